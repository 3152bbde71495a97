"""Fast paths. Each changes speed and memory, and never the result."""
