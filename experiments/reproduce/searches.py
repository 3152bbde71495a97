"""Two ways to choose settings on validation tasks.

Both call `merit`, which trains a run and returns its validation score, at most once for each value.
They return nothing: the caller notes the scores, and picks the best.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def climb(values: Sequence[float], merit: Callable[[float], float]) -> None:
    """From the middle value, moves up or down for as long as the merit rises.

    A fixed grid would leave some methods at its edge, since their best rates lie far apart.
    """
    merit_at = functools.cache(lambda place: merit(values[place]))
    place = len(values) // 2
    merit_at(place)
    while place + 1 < len(values) and merit_at(place + 1) > merit_at(place):
        place += 1
    # Equal merits go down too, which leads out of rates that diverge.
    while place > 0 and merit_at(place - 1) >= merit_at(place):
        place -= 1


def keep_gains(changes: Sequence[Mapping[str, Any]], merit: Callable[[str], float]) -> None:
    """Tries each change of flags on the best settings so far, and keeps it if the merit rises."""
    merit_of = functools.cache(merit)
    best = changes[0]
    for change in changes:
        best = max(best, {**best, **change}, key=lambda flags: merit_of(spelled(flags)))


def spelled(flags: Mapping[str, Any]) -> str:
    """Writes flags as one string of sorted command-line arguments."""
    return " ".join(f"--{name}={flags[name]}" for name in sorted(flags))
