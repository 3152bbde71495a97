"""Draws a network's first weights in other ways than Flax does."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.state import State
from metadeconf.base.weight_names import HEAD, by_name, overlay

Initializer = Callable[[jax.Array, Any, Any], jax.Array]

_GLOROT = jax.nn.initializers.glorot_uniform()
# Each entry draws the model's kernels and the head's kernel. Biases start at 0.
INITIALIZERS: dict[str, tuple[Initializer, Initializer]] = {
    "glorot": (_GLOROT, _GLOROT),
    "unit_head": (_GLOROT, jax.nn.initializers.normal(1.0)),
    "zero_head": (jax.nn.initializers.lecun_normal(), jax.nn.initializers.zeros),
}


def redrawn(state: State, initializer: str, key: jax.Array) -> State:
    """Returns the state with kernels drawn by one of the `INITIALIZERS`, and biases of 0."""
    weights, (of_model, of_head) = state.params["weights"], INITIALIZERS[initializer]

    def draw(place: int, name: str, weight: jax.Array) -> jax.Array:
        if name.endswith("/kernel"):
            initialize = of_head if name.startswith(HEAD) else of_model
            return initialize(jax.random.fold_in(key, place), weight.shape, weight.dtype)
        return jnp.zeros_like(weight) if name.endswith("/bias") else weight

    named = by_name(weights).items()
    drawn = {name: draw(place, name, weight) for place, (name, weight) in enumerate(named)}
    return state.replace(params=state.params | {"weights": overlay(weights, drawn)})
