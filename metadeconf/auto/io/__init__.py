"""Reads and writes tables as people really save them. `docs/files.md` states the rules."""
