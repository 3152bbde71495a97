"""Scores the chosen model on held-out tasks, audits it, and measures what the report plots.

`final_scores.py` is the entry point, and gathers the `Findings` of `findings.py`. The limits on how
many tasks, episodes and points are used are round numbers, which keep this quick.
"""
