"""Starts `python -m experiments.censored_assays`."""

import sys

from experiments.censored_assays.command import main

main(sys.argv[1:])
