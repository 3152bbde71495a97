"""Models whose weights neither loop changes. They are kept among a state's constants."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import Moments
from metadeconf.base.model import Model, Taps


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen(Model):
    """Wraps a model so that its weights are constants, and it always runs in test mode."""

    model: Model

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        return {}, {"model": self.model.init(x, taps)}

    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        model_weights, model_constants = constants["model"]
        return self.model.apply(
            model_weights, model_constants, x, taps._replace(training=False, frozen=True)
        )

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        model_weights, model_constants = constants["model"]
        return self.model.export(model_weights, model_constants, statistics)


class Classes(NamedTuple):
    """A pretrained classifier's last layer, and the mean features of each of its classes."""

    kernel: jax.Array
    bias: jax.Array
    means: jax.Array

    def expected_features(self, features: jax.Array) -> jax.Array:
        """Averages the classes' mean features, weighted by each row's class probabilities."""
        return jax.nn.softmax(features @ self.kernel + self.bias) @ self.means


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained(Frozen):
    """The frozen model that `pretrain` returns, whose batch norm statistics are fixed too.

    Attributes:
        learned: The weights and constants ("model"), the batch norm statistics in the order of
            calls ("moments"), and the classifier's `Classes` ("classes").
        norms: The name of the batch norm layer for each of those statistics.
    """

    learned: dict[str, Any]
    norms: Sequence[str]

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        return {}, self.learned

    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        stored = iter(constants["moments"])
        fixed = taps._replace(moments=lambda *_: next(stored), training=False)
        model_weights, model_constants = constants["model"]
        return self.model.apply(model_weights, model_constants, x, fixed)

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        fixed = jax.tree.map(lambda values: jnp.atleast_1d(values.squeeze()), constants["moments"])
        return super().export(weights, constants, dict(zip(self.norms, fixed, strict=True)))
