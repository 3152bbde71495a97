"""What a user or a method may hold or implement. It imports nothing else of the package."""
