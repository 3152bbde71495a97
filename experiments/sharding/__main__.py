"""Starts `python -m experiments.sharding`."""

import sys

from experiments.sharding.command import main

main(sys.argv[1:])
