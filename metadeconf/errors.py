"""Errors that the caller can mend. Each message gives the cause and the remedy."""

import math
import numbers
from collections.abc import Collection
from typing import Any


class InputError(ValueError):
    """A setting, array or file cannot be used."""


class ShapeError(InputError, AssertionError):
    """An array has the wrong shape. Like any chex failure, it is an `AssertionError` too."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_count(name: str, value: object, least: int = 1) -> None:
    require(
        isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least,
        f"{name} is {value!r}; give a whole number of at least {least}.",
    )


def require_number(name: str, value: object, *, positive: bool = False) -> None:
    """Accepts a finite number that is at least 0, or above 0 if `positive`."""
    number = _as_float(value)
    require(
        math.isfinite(number) and (number > 0 if positive else number >= 0),
        f"{name} is {value!r}; give a finite number {'above' if positive else 'of at least'} 0.",
    )


def require_share(name: str, value: object) -> None:
    require(
        0 <= _as_float(value) < 1, f"{name} is {value!r}; give a number of at least 0 and below 1."
    )


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, f"Unknown {name} {value!r}; choose from {', '.join(choices)}.")


def _as_float(value: Any) -> float:
    """Python, NumPy and JAX scalars count as numbers."""
    scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return float(value) if scalar else math.nan
