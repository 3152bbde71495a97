"""What the machine offers to this process."""

import os


def cores() -> int:
    """Counts the cores that this process may use, where the system tells."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
