"""Evaluation, the memorization audit and their plots."""
