"""Runs a learner: one pass, the inner loop, the outer step and prediction.

Its public functions are exported from `metadeconf`. Do not import from this folder.
"""
