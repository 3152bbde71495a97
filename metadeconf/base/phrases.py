"""Counts, lists and tables, as messages give them."""

from collections.abc import Collection
from typing import Any

_LISTED = 12


def listed(names: Collection[Any]) -> str:
    shown = ", ".join(repr(str(name)) for name in list(names)[:_LISTED])
    return shown + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
