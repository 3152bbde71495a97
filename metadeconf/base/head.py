"""Heads map features to a grid of scores. The usual one is linear, M×N (§3.2 of the paper)."""

import abc
import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.base.errors import InputError
from metadeconf.base.model import Linear
from metadeconf.base.objectives import Objective
from metadeconf.base.predictive import Gaussians
from metadeconf.base.weight_names import HEAD


class HeadContext(NamedTuple):
    """What a head may use besides its weights: the model's constants, `Taps.linear`, and the
    rows' inputs, as they were before any site.

    A head sees each labelled token or pixel as a row.
    """

    objective: Objective
    constants: Any
    linear: Callable[[Linear], jax.Array]
    inputs: jax.Array


class Head(abc.ABC):
    """The output layer. A head without `init` gets its weights from the backbone's `solve`."""

    # M, the rows of the grid.
    groups: int = 1
    # Accelerators round products by default, which ruins kernels, solves and distances.
    precision: str | None = "highest"

    def init(self, key: jax.Array, features: jax.ShapeDtypeStruct, outputs: int) -> Any:
        return None

    @abc.abstractmethod
    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        """Maps `[rows, features]` to `[rows, M, N]`."""

    def predictive(
        self, weights: Any, features: jax.Array, context: HeadContext
    ) -> Gaussians | None:
        """The distribution of the labels, for a regression head that has one."""
        return None

    def direct_scores(self, weights: Any, features: jax.Array) -> jax.Array | None:
        """The grid's `label_scores`, if there is a quicker way when no part acts on the head."""
        return None

    def as_linear(self, weights: Any) -> dict[str, jax.Array]:
        """The `kernel` and `bias` of the dense layer that gives the same scores."""
        raise InputError(
            "This head is no single dense layer; export a function that calls md.predict with "
            "jax.export."
        )

    def at_precision(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision(self.precision) if self.precision else nullcontext()


@dataclasses.dataclass(frozen=True)
class LinearHead(Head):
    groups: int = 1

    precision = None

    def init(self, key: jax.Array, features: jax.ShapeDtypeStruct, outputs: int) -> Any:
        dtype = jnp.promote_types(features.dtype, jnp.float32)
        shape = (features.shape[-1], self.groups * outputs)
        return {
            "kernel": jax.nn.initializers.lecun_normal()(key, shape, dtype),
            "bias": jnp.zeros((self.groups, outputs), dtype),
        }

    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        kernel, bias = weights["kernel"], weights["bias"]
        flat = features @ kernel + bias.reshape(-1)
        flat = context.linear(Linear(HEAD, flat, kernel.shape, lambda other: features @ other))
        return flat.reshape(len(features), *bias.shape)

    def direct_scores(self, weights: Any, features: jax.Array) -> jax.Array:
        layer = self.as_linear(weights)
        return features @ layer["kernel"] + layer["bias"]

    def as_linear(self, weights: Any) -> dict[str, jax.Array]:
        kernel, bias = weights["kernel"], weights["bias"]
        return {"kernel": label_scores(kernel.reshape(-1, *bias.shape)), "bias": label_scores(bias)}


def label_scores(grid: jax.Array) -> jax.Array:
    """The prediction: the mean over the M bins, `[rows, N]`."""
    return grid.mean(-2)


def bin_scores(grid: jax.Array) -> jax.Array:
    """The bin logits: the mean over the N outputs, `[rows, M]`."""
    return grid.mean(-1)
