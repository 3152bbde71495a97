"""Starts `python -m experiments.searches`."""

import sys

from experiments.searches.command import main

main(sys.argv[1:])
