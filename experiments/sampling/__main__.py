"""Starts `python -m experiments.sampling`."""

import sys

from experiments.sampling.command import main

main(sys.argv[1:])
