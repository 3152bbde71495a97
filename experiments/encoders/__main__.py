"""Starts `python -m experiments.encoders`."""

import sys

from experiments.encoders.command import main

main(sys.argv[1:])
