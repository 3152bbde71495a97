"""Turns a table into tasks of numbers: roles, encodings, splits and episodes."""
