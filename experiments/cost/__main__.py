"""Starts `python -m experiments.cost`."""

import sys

from experiments.cost.command import main

main(sys.argv[1:])
