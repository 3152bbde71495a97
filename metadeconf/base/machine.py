"""The number of usable CPU cores, and the tuning of Python's garbage collector."""

import contextlib
import gc
import os
from collections.abc import Iterator

# The garbage collector's threshold, a round number. Importing and tracing make many objects and
# little garbage, so Python's default of collecting after every few hundred only costs time.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


def cores() -> int:
    """Counts the cores that this process may use, or all cores if the system cannot say.

    Example:
        >>> import os
        >>> from metadeconf import tools
        >>> 1 <= tools.cores() <= os.cpu_count()
        True
    """
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def less_garbage_collection() -> Iterator[None]:
    """Makes Python's garbage collector run less often, until the block ends."""
    thresholds = gc.get_threshold()
    is_raised = 0 < thresholds[0] < OBJECTS_BETWEEN_COLLECTIONS
    if is_raised:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*thresholds)
