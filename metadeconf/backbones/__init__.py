"""Backbones, which decide what adapts to a task and how. Each method has its own file."""
