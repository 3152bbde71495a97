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
    """Holds what a head may use besides its weights.

    A head sees each labelled token or pixel as a row.

    Attributes:
        objective: The learner's objective.
        constants: The model's constants.
        linear: `Taps.linear`, which lets other parts act on a linear layer of the head.
        inputs: The rows' inputs, as they were before any site.
        classes: True for the classes that the task has, if it says. The library rules out the
            others afterwards, so only a head that normalises its scores needs this.
        mask: True for the real rows. A head whose rows read each other must leave out the rest.
        key: A PRNG key that differs by task and pass, for a head that draws samples.
    """

    objective: Objective
    constants: Any
    linear: Callable[[Linear], jax.Array]
    inputs: jax.Array
    classes: jax.Array | None = None
    mask: Any = None
    key: Any = None


class Head(abc.ABC):
    """The base of an output layer.

    A backbone or regularizer brings one as its attribute `head`. The head maps features to a grid
    of M×N scores for each row, whose mean over M is the prediction. M is 1, except for methods such
    as `bins`.

    Attributes:
        groups: M, the rows of the grid.
        precision: The precision of its matrix products. Accelerators round those by default, which
            ruins kernels, solves and distances.
    """

    groups: int = 1
    precision: str | None = "highest"

    def init(self, key: jax.Array, features: jax.ShapeDtypeStruct, outputs: int) -> Any:
        """Returns the head's initial weights, for `features` of `[rows, width]` and N `outputs`.

        They adapt in the inner loop. A head of a `ClosedForm` backbone needs none.
        """
        return None

    @abc.abstractmethod
    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        """Maps features `[rows, width]` to the grid `[rows, M, N]`."""

    def predictive(
        self, weights: Any, features: jax.Array, context: HeadContext
    ) -> Gaussians | None:
        """Returns the distribution of the labels, for a regression head that has one.

        Its mean is then the prediction, in place of what `apply` gives.
        """
        return None

    def direct_scores(self, weights: Any, features: jax.Array) -> jax.Array | None:
        """Returns the grid's mean over M by a shortcut, or None if the head has none.

        It is used only when no part acts on the head.
        """
        return None

    def as_linear(self, weights: Any) -> dict[str, jax.Array]:
        """Returns the `kernel` and `bias` of a dense layer that gives the same scores."""
        raise InputError(
            "This head is no single dense layer; export a function that calls md.predict with "
            "jax.export."
        )

    def at_precision(self) -> AbstractContextManager[Any]:
        """Returns a context in which matrix products have this head's `precision`."""
        return jax.default_matmul_precision(self.precision) if self.precision else nullcontext()


@dataclasses.dataclass(frozen=True)
class LinearHead(Head):
    """The default head: one dense layer, whose M×N outputs form the grid."""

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
    """Returns the prediction: the mean over the M bins, `[rows, N]`."""
    return grid.mean(-2)


def bin_scores(grid: jax.Array) -> jax.Array:
    """Returns the bin logits: the mean over the N outputs, `[rows, M]`."""
    return grid.mean(-1)
