"""Formats counts, lists and tables for messages."""

from collections.abc import Collection
from typing import Any

# The most names that a message lists, a rule of thumb that keeps it to a few lines.
_LISTED = 12


def listed(names: Collection[Any]) -> str:
    """Joins quoted names with commas, and ends a long list with "and N more"."""
    shown = ", ".join(repr(str(name)) for name in list(names)[:_LISTED])
    return shown + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")


def counted(count: int, noun: str) -> str:
    """Returns a count and its noun in the singular or plural, such as "1 row" or "3 classes"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def aligned(rows: list[list[str]]) -> str:
    """Lays out rows of cells as a text table with left-aligned columns.

    Args:
        rows: The cells as text. All rows have the same length.

    Example:
        >>> from metadeconf import tools
        >>> print(tools.aligned([["method", "mse"], ["maml", "0.41"]]))
        method  mse
        maml    0.41
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
