"""How this process uses the machine."""

import contextlib
import gc
import os
from collections.abc import Iterator

# Importing and tracing make many objects and little garbage, so Python's default of looking for it
# after every few hundred objects only costs time.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


def cores() -> int:
    """Counts the cores that this process may use, where the system tells."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Makes Python look for garbage less often, until the block ends."""
    usual = gc.get_threshold()
    is_raised = 0 < usual[0] < OBJECTS_BETWEEN_COLLECTIONS
    if is_raised:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*usual)
