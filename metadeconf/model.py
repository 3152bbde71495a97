"""What the core asks of a model. `metadeconf.models` adapts Flax modules and functions to it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import jax

INPUT = "input"
HIDDEN = "hidden"  # Stands for every site after the input.
FEATURES = "features"

Moments = tuple[jax.Array, jax.Array]


def inner_sites(sites: Iterable[str]) -> list[str]:
    """Those inside the model, or its features if it has none."""
    return [site for site in sites if site not in (INPUT, FEATURES)] or [FEATURES]


class Linear(NamedTuple):
    """One call of a dense or convolutional layer.

    Attributes:
        name: Such as "model/Dense_0" or "head". Its weights' names start with it.
        outputs: With the bias, before any normalisation or activation. Channels come last.
        with_kernel: Runs the same inputs through another kernel, without a bias.
        inputs: Those of a dense layer that computes `inputs @ kernel` in the usual way.
        bias: What such a layer then adds, if anything.
    """

    name: str
    outputs: jax.Array
    kernel_shape: tuple[int, ...]
    with_kernel: Callable[[jax.Array], jax.Array]
    inputs: jax.Array | None = None
    bias: jax.Array | None = None


class Taps(NamedTuple):
    """The calls that a model makes back into the library during one pass.

    Attributes:
        site: `site(name, values)` lets the learner's parts alter the values at a named place.
        linear: `linear(call)` lets them alter a linear layer's outputs.
        moments: `moments(values, axes)` gives the mean and variance that batch norm must use.
        key: Randomness for the model's own layers.
        training: Whether this is a meta-training pass.
    """

    site: Callable[[str, jax.Array], jax.Array]
    linear: Callable[[Linear], jax.Array]
    moments: Callable[[jax.Array, tuple[int, ...]], Moments]
    key: jax.Array
    training: bool


class Model(Protocol):
    """A function from rows to features. The head is the library's."""

    def init(self, x: jax.Array, taps: Taps) -> tuple[Any, Any]:
        """Returns the weights, and the constants that neither loop changes."""

    def apply(self, weights: Any, constants: Any, x: jax.Array, taps: Taps) -> jax.Array: ...
