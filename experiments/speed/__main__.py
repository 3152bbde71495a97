"""Starts `python -m experiments.speed`."""

import sys

from experiments.speed.command import main

main(sys.argv[1:])
