"""Chooses which rows to measure next, from what a model believes about their labels."""
