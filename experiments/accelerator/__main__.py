"""Starts `python -m experiments.accelerator`."""

import sys

from experiments.accelerator.command import main

main(sys.argv[1:])
