"""Starts `python -m experiments.scaling`."""

import sys

from experiments.scaling.command import main

main(sys.argv[1:])
