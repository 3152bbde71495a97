"""The linear M×N head (§3.2 of the paper). M is 1 without bins."""

import jax
import jax.numpy as jnp

Head = dict[str, jax.Array]


def init_head(key: jax.Array, features: jax.ShapeDtypeStruct, groups: int, outputs: int) -> Head:
    dtype = jnp.promote_types(features.dtype, jnp.float32)
    shape = (features.shape[-1], groups * outputs)
    return {
        "kernel": jax.nn.initializers.lecun_normal()(key, shape, dtype),
        "bias": jnp.zeros((groups, outputs), dtype),
    }


def apply_head(head: Head, features: jax.Array) -> jax.Array:
    """Maps `[rows, features]` to a grid of scores, `[rows, M, N]`."""
    return (features @ head["kernel"]).reshape(len(features), *head["bias"].shape) + head["bias"]


def label_scores(grid: jax.Array) -> jax.Array:
    """The prediction: the mean over the M bins, `[rows, N]`."""
    return grid.mean(-2)


def bin_scores(grid: jax.Array) -> jax.Array:
    """The bin logits: the mean over the N outputs, `[rows, M]`."""
    return grid.mean(-1)
