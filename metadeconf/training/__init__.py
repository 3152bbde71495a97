"""The run loop that every experiment shares, and what it stores."""
