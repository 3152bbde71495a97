"""The interface between the library and a model, and the callbacks that a model makes in a pass.

`metadeconf.models` adapts Flax modules and plain functions to it. A *site* is a named place in the
network, such as its input or its features, where a backbone or regularizer may alter the values.
"""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import Moments, is_array, masked_moments
from metadeconf.base.weight_names import by_name, overlay

INPUT = "input"
HIDDEN = "hidden"  # Stands for every site after the input.
FEATURES = "features"


def inner_sites(sites: Iterable[str]) -> list[str]:
    """Returns the sites inside the model, or "features" if it has none."""
    return [site for site in sites if not is_input(site) and site != FEATURES] or [FEATURES]


def is_input(site: str) -> bool:
    """Tells whether a site is the model's input, or one array of a pytree of inputs."""
    return site.partition("/")[0] == INPUT


def through_input_sites(x: Any, site: Callable[[str, jax.Array], jax.Array]) -> Any:
    """Passes the inputs through the `site` callback, and returns what it makes of them.

    A single array is the site "input". In a pytree, each array of floats is the site "input/NAME".
    """
    if is_array(x):
        return site(INPUT, x)
    floats = {
        name: leaf for name, leaf in by_name(x).items() if jnp.issubdtype(leaf.dtype, jnp.floating)
    }
    return overlay(x, {name: site(f"{INPUT}/{name}", leaf) for name, leaf in floats.items()})


class Linear(NamedTuple):
    """Describes one call of a dense or convolutional layer.

    Attributes:
        name: Its name, such as "model/Dense_0" or "head", with which its weights' names start.
        outputs: Its outputs with the bias, before any normalisation or activation. Channels come
            last.
        with_kernel: Runs the same inputs through another kernel, without a bias.
        inputs: The inputs of a dense layer that computes `inputs @ kernel` in the usual way.
        bias: What such a layer then adds, if anything.
        kernel_shape: The shape of its kernel.
    """

    name: str
    outputs: jax.Array
    kernel_shape: tuple[int, ...]
    with_kernel: Callable[[jax.Array], jax.Array]
    inputs: jax.Array | None = None
    bias: jax.Array | None = None


class Factors(NamedTuple):
    """Stands for the change `down @ up` of a dense kernel, which is never formed."""

    down: jax.Array
    up: jax.Array


class Averaging(NamedTuple):
    """Describes how a batch norm layer keeps running averages.

    Attributes:
        momentum: The weight of the old averages in each outer step's update.
        wanted: Whether this call asks for the running averages, in place of a task's statistics.
        first: The mean and variance that the layer came with, if it has any.
    """

    momentum: float = 0.99
    wanted: bool = False
    first: Moments | None = None


class Taps(NamedTuple):
    """Holds the calls that a model makes back into the library during one pass.

    Attributes:
        site: `site(name, values)` lets the learner's parts alter the values at a named place.
        linear: `linear(call)` lets them alter a linear layer's outputs.
        moments: `moments(name, values, axes, mask)` gives the mean and variance that a batch norm
            layer must use. `mask` marks the entries that count, or is None. The Flax adapters add
            a fifth argument, which describes the layer's running averages.
        key: Randomness for the model's own layers.
        training: Whether this is a meta-training pass.
        before_linear: `before_linear(name, inputs)` gives the inputs that a linear layer must take.
        frozen: Whether the model was trained before, and must use its running averages.
        factors: For the Flax adapters, the low-rank change that each dense layer must add.
        earlier_layout: For the library's own models, whether the state is from format 1 or 2.
    """

    site: Callable[[str, jax.Array], jax.Array]
    linear: Callable[[Linear], jax.Array]
    moments: Callable[..., Moments]
    key: jax.Array
    training: bool
    before_linear: Callable[[str, jax.Array], jax.Array] = lambda name, inputs: inputs
    frozen: bool = False
    factors: Mapping[str, Factors | None] = {}
    earlier_layout: bool = False


def plain_taps(rows: int | jax.Array, key: jax.Array | None = None, training: bool = False) -> Taps:
    """Returns taps that alter nothing, to run a model without a learner's hooks.

    `rows` is the number of rows, or a mask of the real ones.
    """
    real = jnp.ones(rows, bool) if isinstance(rows, int) else rows
    return Taps(
        site=lambda name, values: values,
        linear=lambda layer: layer.outputs,
        moments=lambda name, values, axes, mask, *_: masked_moments(values, axes, real, mask),
        key=jax.random.key(0) if key is None else key,
        training=training,
    )


class Model(abc.ABC):
    """Maps rows to features, or to scores. Subclass it to adapt another framework."""

    @abc.abstractmethod
    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        """Returns the weights, and the constants, which no gradient changes."""

    @abc.abstractmethod
    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        """Runs one task's rows."""

    def updated_constants(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        """Returns the constants after a training pass, for a model that updates some itself."""
        return constants

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        """Returns what `md.weights` gives. `statistics` are a task's, by batch norm layer."""
        return weights
