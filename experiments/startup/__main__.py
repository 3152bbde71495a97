"""Starts `python -m experiments.startup`."""

import sys

from experiments.startup.command import main

main(sys.argv[1:])
