"""Reads and writes tables as people really save them. `docs/own-data.md` states the rules."""
