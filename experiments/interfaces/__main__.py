"""Starts `python -m experiments.interfaces`."""

import sys

from experiments.interfaces.command import main

main(sys.argv[1:])
