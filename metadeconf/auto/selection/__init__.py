"""Cross-validates the methods over tasks, chooses the likelihood, and calibrates and blends."""
