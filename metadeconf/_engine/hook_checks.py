"""Names the part and the hook when a method gets a hook wrong. These checks run while tracing."""

import difflib
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.errors import InputError, require
from metadeconf.base.parts import Backbone, Part, Regularizer

_MISSPELT_SIMILARITY = 0.9


def check_hook_names(part: Part) -> None:
    base = Backbone if isinstance(part, Backbone) else Regularizer
    hooks = [name for name, _ in inspect.getmembers(base, inspect.isfunction)]
    for hook in hooks:
        require(
            callable(getattr(part, hook)),
            f"{part.name} has a field named as the hook {hook}; rename it.",
        )
    for name, _ in inspect.getmembers(type(part), inspect.isfunction):
        if name not in hooks and not name.startswith("_"):
            for hook in difflib.get_close_matches(name, hooks, 1, _MISSPELT_SIMILARITY):
                raise InputError(f"{part.name} has a method {name}; did you mean the hook {hook}?")


def shaped_like(given: Any, result: Any, part: Part, hook: str) -> Any:
    """Returns `result`, which must be an altered copy of what the hook was `given`."""
    if jax.tree.structure(result) != jax.tree.structure(given):  # type: ignore[operator]
        raise InputError(
            f"{part.name}.{hook} returned {type(result).__name__}; on every path, return what it "
            "was given or an altered copy."
        )
    return result


def loss_term(result: Any, part: Part, hook: str, shape: tuple[int, ...] = ()) -> Any:
    """Returns `result`, which must be one number, or have the first axes of `shape`."""
    found = None if result is None else list(jnp.shape(result))
    expected = "a number for each row" if shape else "one number"
    require(
        found is not None and found == list(shape[: len(found)]),
        f"{part.name}.{hook} returned shape {found}; return {expected}.",
    )
    return result
