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
    model: Model

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        return {}, {"model": self.model.init(x, taps)}

    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        kept, its_constants = constants["model"]
        return self.model.apply(kept, its_constants, x, taps._replace(training=False, frozen=True))

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        kept, its_constants = constants["model"]
        return self.model.export(kept, its_constants, statistics)


class Classes(NamedTuple):
    """A pretrained classifier's last layer, and the mean features of each of its classes."""

    kernel: jax.Array
    bias: jax.Array
    means: jax.Array

    def expected_features(self, features: jax.Array) -> jax.Array:
        return jax.nn.softmax(features @ self.kernel + self.bias) @ self.means


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained(Frozen):
    """What `pretrain` returns. `learned` has "model", batch norm's "moments" and "classes".
    `norms` names the layer of each of those moments."""

    learned: dict[str, Any]
    norms: Sequence[str]

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        return {}, self.learned

    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        stored = iter(constants["moments"])
        fixed = taps._replace(moments=lambda *_: next(stored), training=False)
        kept, its_constants = constants["model"]
        return self.model.apply(kept, its_constants, x, fixed)

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        fixed = jax.tree.map(lambda values: jnp.atleast_1d(values.squeeze()), constants["moments"])
        return super().export(weights, constants, dict(zip(self.norms, fixed, strict=True)))
