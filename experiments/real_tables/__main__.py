"""Starts `python -m experiments.real_tables`."""

import sys

from experiments.real_tables.command import main

main(sys.argv[1:])
