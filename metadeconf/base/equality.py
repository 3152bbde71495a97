"""Tells when two learners are the same, so that they can share their compiled programs.

Only what this library, JAX, Flax and optax define is compared by value. A user's own function or
class may read a global that has changed since it was last compiled, so it never equals anything.
"""

import dataclasses
import enum
import functools
import sys
import types
from typing import Any

import jax
import numpy as np

_LIBRARIES = ("flax", "jax", "metadeconf", "optax")
# A closure may hold itself, so the recursion needs a limit. This one is a rule of thumb, and a
# value that is nested more deeply merely equals nothing.
_DEEPEST = 40


def comparable(value: Any, depth: int = 0) -> Any:
    """Returns a hashable key, which equals another only if the two values must behave alike."""
    if value is None or type(value) in (bool, int, float, str):
        return type(value), repr(value)
    if isinstance(value, enum.Enum | np.dtype | jax.Device) or _is_library_name(value):
        return value
    if depth > _DEEPEST or (contents := _contents(value)) is None:
        return object()
    kind = value.__code__ if isinstance(value, types.FunctionType) else type(value)
    return kind, *(comparable(item, depth + 1) for item in contents)


def _contents(value: Any) -> Any:
    """Returns the values that determine how `value` behaves, or None if they cannot be known."""
    if type(value) in (tuple, list):
        return value
    if type(value) is dict:
        return value.items()
    if type(value) is functools.partial:
        return value.func, value.args, value.keywords
    if isinstance(value, types.FunctionType):
        # Unlike `__module__`, the globals are not copied to a wrapper by `functools.wraps`.
        if not _is_library(value.__globals__.get("__name__")):
            return None
        closure = [_cell_value(cell) for cell in value.__closure__ or ()]
        return value.__defaults__, value.__kwdefaults__, closure
    # Flax's transforms make a class of their own from a user's, so the bases count too.
    modules = {kind.__module__ for kind in type(value).__mro__} - {"abc", "builtins", "typing"}
    if not modules or not all(map(_is_library, modules)):
        return None
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value if isinstance(value, tuple) else getattr(value, "settings", None)


def _cell_value(cell: Any) -> Any:
    """Returns what a closure's cell holds, or None if it is empty."""
    try:
        return cell.cell_contents
    except ValueError:  # The enclosing function never set that variable.
        return None


def _is_library_name(value: Any) -> bool:
    """Tells whether `value` is a library's own function or class, such as `jax.nn.relu`."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    return (
        _is_library(module)
        and isinstance(name, str)
        and getattr(sys.modules.get(str(module)), name, None) is value
    )


def _is_library(module: Any) -> bool:
    """Tells whether a module's name belongs to one of the packages that are compared by value."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES
