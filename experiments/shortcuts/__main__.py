"""Starts `python -m experiments.shortcuts`."""

import sys

from experiments.shortcuts.command import main

main(sys.argv[1:])
