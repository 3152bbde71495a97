"""Errors that the caller can mend. Each message gives the cause and the remedy."""

import contextlib
import logging
import math
import numbers
import sys
from collections.abc import Collection, Iterator
from typing import Any


class InputError(ValueError):
    """A setting, array or file cannot be used."""


class DamageError(InputError):
    """A stored file is missing, or is not as it was written."""


class ShapeError(InputError, AssertionError):
    """An array has the wrong shape. Like any chex failure, it is an `AssertionError` too."""


class DivergenceError(RuntimeError):
    """Training met a value that is not finite."""


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """For a command: ends with a message, and no traceback, on what the user can mend."""
    # Orbax warns through absl about every restore that has no target tree.
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        yield
    except (InputError, DivergenceError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to resume.", file=sys.stderr)
        sys.exit(130)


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


def require_fraction(name: str, value: object) -> None:
    require(0 <= _as_float(value) <= 1, f"{name} is {value!r}; give a number from 0 to 1.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, f"Unknown {name} {value!r}; choose from {', '.join(choices)}.")


def _as_float(value: Any) -> float:
    """Python, NumPy and JAX scalars count as numbers."""
    scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return float(value) if scalar else math.nan
