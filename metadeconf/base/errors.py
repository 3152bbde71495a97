"""Errors that the caller can fix, and checks that raise them. A message gives cause and remedy."""

import contextlib
import errno
import io
import logging
import math
import numbers
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """Says that a setting, array or file cannot be used, and gives the remedy.

    It is a `ValueError`. One about a shape is an `AssertionError` too, as chex's are. A class or
    bin label that is out of range raises it as well, except inside your own `jit`, where values
    cannot be read: there it makes the loss NaN.
    """


class DamageError(InputError):
    """A stored file is missing, or is not as it was written."""


class ShapeError(InputError, AssertionError):
    """An array has the wrong shape. Like any chex failure, it is an `AssertionError` too."""


class DivergenceError(RuntimeError):
    """Says that training met a value that is not finite."""


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """Ends a command with a message, and no traceback, on an error that the user can mend.

    Wrap a command's `main` in it. An `InputError`, a `DivergenceError` or a full disk exits with
    status 1, and Ctrl-C with status 130. For the rest of the process, it also hides absl's
    warnings, and makes standard output and error escape the characters that they cannot encode.

    Example:
        >>> from metadeconf import tools
        >>> try:
        ...     with tools.short_errors():
        ...         tools.require(False, "There are no tasks; give some.")
        ... except SystemExit as stop:
        ...     print(stop.code)
        Error: There are no tasks; give some.
    """
    # Orbax warns through absl about every restore that has no target tree.
    logging.getLogger("absl").setLevel(logging.ERROR)
    for stream in (sys.stdout, sys.stderr):  # Their encoding may lack ±, or a user's own letters.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with disk_errors(None):
            yield
    except (InputError, DivergenceError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to resume.", file=sys.stderr)
        sys.exit(130)  # The shell's convention: 128 plus the number of SIGINT.


@contextlib.contextmanager
def disk_errors(folder: Path | None) -> Iterator[None]:
    """Turns a full disk into an `InputError` that says how to resume the work.

    Args:
        folder: The folder that the block writes to, for the message, or None to name none.

    Example:
        >>> import errno, pathlib
        >>> from metadeconf import tools
        >>> with tools.disk_errors(pathlib.Path("runs")):  # doctest: +ELLIPSIS
        ...     raise OSError(errno.ENOSPC, "No space left")
        Traceback (most recent call last):
        metadeconf.base.errors.InputError: Cannot write to runs (No space left); free some ...
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        raise InputError(
            f"Cannot write to {folder or 'the disk'} ({error.strerror}); free some space, and run "
            "the same command again to resume."
        ) from error


def require(condition: object, message: str) -> None:
    """Raises an `InputError` unless a condition holds.

    Args:
        condition: Any value, which passes if it is true.
        message: The error's text. It should give the cause and the remedy.

    Example:
        >>> from metadeconf import tools
        >>> shots = 0
        >>> tools.require(shots > 0, f"shots is {shots}; give at least 1.")
        Traceback (most recent call last):
        metadeconf.base.errors.InputError: shots is 0; give at least 1.
    """
    if not condition:
        raise InputError(message)


def require_count(name: str, value: object, least: int = 1) -> None:
    """Accepts a whole number of at least `least`, but no boolean."""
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
    """Accepts a number in [0, 1), which excludes 1."""
    require(
        0 <= _as_float(value) < 1, f"{name} is {value!r}; give a number of at least 0 and below 1."
    )


def require_fraction(name: str, value: object) -> None:
    """Accepts a number in [0, 1], which includes 1."""
    require(0 <= _as_float(value) <= 1, f"{name} is {value!r}; give a number from 0 to 1.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raises an `InputError` that lists the choices, unless a value is one of them.

    Args:
        name: What the message calls the value.
        value: The value to check.
        choices: The accepted values. A dict gives its keys.

    Example:
        >>> from metadeconf import tools
        >>> tools.require_choice("split", "tset", ["train", "test"])
        Traceback (most recent call last):
        metadeconf.base.errors.InputError: Unknown split 'tset'; choose from train, test.
    """
    require(value in choices, f"Unknown {name} {value!r}; choose from {', '.join(choices)}.")


def _as_float(value: Any) -> float:
    """Returns a Python, NumPy or JAX scalar as a float, and NaN for anything else."""
    scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return float(value) if scalar else math.nan
