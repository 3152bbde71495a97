"""Cross-validates the methods over tasks, then blends, calibrates and tests them."""
