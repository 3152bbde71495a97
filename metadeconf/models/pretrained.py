"""Models whose weights neither loop changes. They are kept among a state's constants."""

import dataclasses
from typing import Any, NamedTuple

import jax

from metadeconf.model import Model, Taps


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    model: Model

    def init(self, x: jax.Array, taps: Taps) -> tuple[Any, Any]:
        return {}, {"model": self.model.init(x, taps)}

    def apply(self, weights: Any, constants: Any, x: jax.Array, taps: Taps) -> jax.Array:
        kept_weights, kept_constants = constants["model"]
        return self.model.apply(kept_weights, kept_constants, x, taps._replace(training=False))


class Classes(NamedTuple):
    """A pretrained classifier's last layer, and the mean features of each of its classes."""

    kernel: jax.Array
    bias: jax.Array
    means: jax.Array

    def expected_features(self, features: jax.Array) -> jax.Array:
        return jax.nn.softmax(features @ self.kernel + self.bias) @ self.means


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained(Frozen):
    """What `pretrain` returns. `learned` has "model", batch norm's "moments" and "classes"."""

    learned: dict[str, Any]

    def init(self, x: jax.Array, taps: Taps) -> tuple[Any, Any]:
        return {}, self.learned

    def apply(self, weights: Any, constants: Any, x: jax.Array, taps: Taps) -> jax.Array:
        stored = iter(constants["moments"])
        fixed = taps._replace(moments=lambda values, axes: next(stored))
        return super().apply(weights, constants, x, fixed)
