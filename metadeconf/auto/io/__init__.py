"""Reads and writes tables as people really save them. `docs/tables.md` states the rules."""
