"""Draws a network's first weights in other ways than Flax does."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import metadeconf as md

Initializer = Callable[[jax.Array, Any, Any], jax.Array]

_GLOROT = jax.nn.initializers.glorot_uniform()
# Each entry draws the model's kernels and the head's kernel. Biases start at 0.
INITIALIZERS: dict[str, tuple[Initializer, Initializer]] = {
    "glorot": (_GLOROT, _GLOROT),
    "unit_head": (_GLOROT, jax.nn.initializers.normal(1.0)),
    "zero_head": (jax.nn.initializers.lecun_normal(), jax.nn.initializers.zeros),
}


def redrawn(state: md.State, initializer: str, key: jax.Array) -> md.State:
    """Returns the state with kernels drawn by one of the `INITIALIZERS`, and biases of 0."""
    weights, (of_model, of_head) = state.params["weights"], INITIALIZERS[initializer]

    def draw(place: int, path: Any, weight: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if name.endswith("/kernel"):
            initialize = of_head if name.startswith("head") else of_model
            return initialize(jax.random.fold_in(key, place), weight.shape, weight.dtype)
        return jnp.zeros_like(weight) if name.endswith("/bias") else weight

    leaves, structure = jax.tree.flatten_with_path(weights)
    drawn = [draw(place, path, weight) for place, (path, weight) in enumerate(leaves)]
    return state.replace(params=state.params | {"weights": jax.tree.unflatten(structure, drawn)})
