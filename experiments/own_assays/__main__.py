"""Starts `python -m experiments.own_assays`."""

import sys

from experiments.own_assays.command import main

main(sys.argv[1:])
