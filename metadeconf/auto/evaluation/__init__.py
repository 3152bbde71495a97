"""Scores the chosen model on held-out tasks, audits it, and measures what the report plots."""
