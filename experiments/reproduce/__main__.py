"""Starts `python -m experiments.reproduce`."""

import signal
import sys

from experiments.reproduce.command import main

signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no run outlives this one.
main(sys.argv[1:])
