"""Backbones say what adapts to a task, and how. Each has a file."""
