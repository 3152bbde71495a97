"""LoRA: Hu et al., "LoRA: low-rank adaptation of large language models", ICLR 2022."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import Moments
from metadeconf.base.errors import require
from metadeconf.base.model import Model, Taps
from metadeconf.base.weight_names import by_name, is_under, overlay

# What Flax, Equinox and Haiku call a layer's matrix. NNX and boxed Linen weights end in "value".
_KERNEL = re.compile(r"(^|/)(kernel|weight|w)(/value)?$")
_BASE = "base"


@dataclasses.dataclass(frozen=True, eq=False)
class Lora(Model):
    """Its weights are named as the model's are, with "lora" in place of "kernel"."""

    model: Model
    rank: int
    layers: tuple[str, ...] | None
    whole: tuple[str, ...]

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        base = self.model.init(x, taps)
        named = by_name(base[0])
        weights = {name: leaf for name, leaf in named.items() if is_under(name, self.whole)}
        kernels = [
            name for name, leaf in named.items() if name not in weights and self._takes(name, leaf)
        ]
        for pattern in (*(self.layers or ["*"]), *self.whole):
            require(
                any(is_under(name, [pattern]) for name in (*kernels, *weights)),
                f"lora finds no layer under {pattern!r}; "
                f"the model's weights are {', '.join(named) or 'none'}.",
            )
        for place, name in enumerate(kernels):
            inputs, outputs = _as_matrix(named[name].shape)
            dtype, key = (
                jnp.promote_types(named[name].dtype, jnp.float32),
                jax.random.fold_in(taps.key, place),
            )
            down = jax.random.normal(key, (inputs, self.rank), dtype) / inputs**0.5
            weights[_factors_name(name)] = {
                "down": down,
                "up": jnp.zeros((self.rank, outputs), dtype),
            }
        return weights, {_BASE: base}

    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        return self.model.apply(*self._merged(weights, constants), x, taps)

    def updated_constants(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        merged, its_constants = self._merged(weights, constants)
        updated = self.model.updated_constants(merged, its_constants, x, taps)
        return {_BASE: (constants[_BASE][0], updated)}

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        return self.model.export(*self._merged(weights, constants), statistics)

    def _takes(self, name: str, leaf: jax.Array) -> bool:
        if self.layers is None:
            return bool(_KERNEL.search(name)) and leaf.ndim in (2, 3)
        return (
            is_under(name, self.layers)
            and leaf.ndim > 1
            and (name in self.layers or bool(_KERNEL.search(name)))
        )

    def _merged(self, weights: Any, constants: Any) -> tuple[Any, Any]:
        base, its_constants = constants[_BASE]
        changed = {}
        for name, leaf in by_name(base).items():
            if factors := weights.get(_factors_name(name)):
                changed[name] = leaf + (factors["down"] @ factors["up"]).reshape(leaf.shape)
            elif name in weights:
                changed[name] = weights[name]
        return overlay(base, changed), its_constants


def _factors_name(name: str) -> str:
    return _KERNEL.sub(r"\1lora", name) if _KERNEL.search(name) else f"{name}/lora"


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the squarest split of the axes, which for attention keeps the heads together."""
    splits = ((math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in range(1, len(shape)))
    return min(splits, key=sum)
