"""The largest inputs that are read. Each limit is checked before the work that it bounds."""

from metadeconf.base.errors import require

# The limits, by the unit that a message names. They are round numbers that bound memory and time.
MOST = {
    "bytes": 2_000_000_000,
    "rows": 5_000_000,
    "columns": 10_000,
    "inputs": 20_000,
    "cells": 200_000_000,
    "categories": 100_000,
    "classes": 1_000,
    "targets": 20,
    "characters": 5_000_000,
    "images": 500_000,
    "support rows": 2_000,
    "suggestions": 1_000,
}


def check_limit(subject: str, unit: str, count: int, remedy: str = "give a part of it") -> None:
    """Refuses `subject` if its `count` exceeds the limit `MOST[unit]`."""
    require(
        count <= MOST[unit],
        f"{subject} has more than the limit of {MOST[unit]:,} {unit}; {remedy}.",
    )


def check_size(name: str, rows: int, columns: int) -> None:
    """Refuses a table with too many rows, columns or cells."""
    for unit, count in (("rows", rows), ("columns", columns), ("cells", rows * columns)):
        check_limit(name, unit, count)
