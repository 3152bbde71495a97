"""LoRA: Hu et al., "LoRA: low-rank adaptation of large language models", ICLR 2022."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import Moments
from metadeconf.base.errors import require
from metadeconf.base.model import Factors, Model, Taps
from metadeconf.base.weight_names import by_name, is_under, overlay
from metadeconf.models.kernel_layouts import KernelLayout, kernel_layouts

# What Flax, Equinox and Haiku call a layer's matrix. NNX and boxed Linen weights end in "value".
_KERNEL = re.compile(r"(^|/)(kernel|weight|w)(/value)?$")
_BASE = "base"


@dataclasses.dataclass(frozen=True, eq=False)
class Lora(Model):
    """Learns two factors for each layer of another model, whose own weights become constants.

    The factors are named as the model's weights are, with "lora" in place of "kernel". Those of
    stacked layers have the stack's axes first.
    """

    model: Model
    rank: int
    layers: tuple[str, ...] | None
    whole: tuple[str, ...]

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        base = self.model.init(x, taps)
        named, layouts = by_name(base[0]), self._layouts(base, x)
        if taps.earlier_layout:  # Formats 1 and 2 treat a stack of layers as one matrix.
            layouts = {name: KernelLayout.squarest(jnp.shape(named[name])) for name in named}
        weights = {name: leaf for name, leaf in named.items() if is_under(name, self.whole)}
        kernels = [
            name
            for name, leaf in named.items()
            if name not in weights and self._gets_factors(name, leaf, layouts[name])
        ]
        for pattern in (*(self.layers or ["*"]), *self.whole):
            require(
                any(is_under(name, [pattern]) for name in (*kernels, *weights)),
                f"lora finds no layer under {pattern!r}; "
                f"the model's weights are {', '.join(named) or 'none'}."
                + " For an NNX module with adapters of its own, give from_flax its wrt."
                * any("lora_a" in name for name in named),
            )
        for place, name in enumerate(kernels):
            down, up = self._shapes(named[name], layouts[name])
            dtype = jnp.promote_types(named[name].dtype, jnp.float32)
            drawn = jax.random.normal(jax.random.fold_in(taps.key, place), down, dtype)
            weights[_factors_name(name)] = {
                "down": drawn / down[-2] ** 0.5,
                "up": jnp.zeros(up, dtype),
            }
        return weights, {_BASE: base}

    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        return self.model.apply(*self._for_pass(weights, constants, x, taps))

    def updated_constants(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        updated = self.model.updated_constants(*self._for_pass(weights, constants, x, taps))
        return {_BASE: (constants[_BASE][0], updated)}

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        base, base_constants = constants[_BASE]
        return self.model.export(self._merged(weights, base), base_constants, statistics)

    @functools.cached_property
    def _known_layouts(self) -> dict[Any, dict[str, KernelLayout]]:
        return {}

    def _layouts(self, base: tuple[Any, Any], x: Any) -> dict[str, KernelLayout]:
        """Traces the model once for each set of shapes that its weights have."""
        if (shapes := _all_shapes(base[0])) not in self._known_layouts:
            self._known_layouts[shapes] = kernel_layouts(self.model, *base, x)
        return self._known_layouts[shapes]

    def _gets_factors(self, name: str, leaf: jax.Array, layout: KernelLayout) -> bool:
        """Returns whether a weight gets low-rank factors, by the rules that `lora` documents."""
        is_kernel = bool(_KERNEL.search(name))
        if layout.matrix is None:
            return False
        if self.layers is None:
            return is_kernel and (layout.layer is not None or leaf.ndim - len(layout.stacked) <= 3)
        return is_under(name, self.layers) and (name in self.layers or is_kernel)

    def _shapes(self, kernel: jax.Array, layout: KernelLayout) -> tuple[Any, Any]:
        """Returns the shapes of a kernel's "down" and "up" factors."""
        assert layout.matrix is not None
        stack = [kernel.shape[axis] for axis in layout.stacked]
        return (*stack, layout.matrix[0], self.rank), (*stack, self.rank, layout.matrix[1])

    def _for_pass(self, weights: Any, constants: Any, x: Any, taps: Taps) -> tuple[Any, ...]:
        """Returns the weights, constants, inputs and taps for a pass of the wrapped model.

        Factors are passed unmerged to each layer that can take them, since a merged kernel would be
        a copy for each task and inner step.
        """
        base, base_constants = constants[_BASE]
        layouts, merging, unmerged = self._layouts(constants[_BASE], x), dict(weights), {}
        for name, kernel in by_name(base).items():
            layout, factors = layouts[name], weights.get(_factors_name(name))
            if not factors or layout.layer is None:
                continue
            # A layer's transform slices the factors along the same axes as the kernel.
            places, pair = layout.stacked, (factors["down"], factors["up"])
            fits = tuple(map(jnp.shape, pair)) == self._shapes(kernel, layout)
            if fits and all(place < pair[0].ndim for place in places):
                moved = (jnp.moveaxis(factor, range(len(places)), places) for factor in pair)
                unmerged[layout.layer] = Factors._make(moved)
                del merging[_factors_name(name)]
        return self._merged(merging, base), base_constants, x, taps._replace(factors=unmerged)

    def _merged(self, weights: Any, base: Any) -> Any:
        """Returns the `base` weights with factors added in, and fully learned weights replaced."""
        changed = {}
        for name, leaf in by_name(base).items():
            if factors := weights.get(_factors_name(name)):
                change = factors["down"] @ factors["up"]
                layouts = self._known_layouts[_all_shapes(base)]
                stacked = layouts[name].stacked if change.ndim > 2 else ()
                in_front = jnp.moveaxis(leaf, stacked, range(len(stacked)))
                summed = in_front + change.reshape(in_front.shape)
                changed[name] = jnp.moveaxis(summed, range(len(stacked)), stacked)
            elif name in weights:
                changed[name] = weights[name]
        return overlay(base, changed)


def _factors_name(name: str) -> str:
    """Returns the name of a weight's factors, such as "Dense_0/lora" for "Dense_0/kernel"."""
    return _KERNEL.sub(r"\1lora", name) if _KERNEL.search(name) else f"{name}/lora"


def _all_shapes(weights: Any) -> tuple[Any, ...]:
    """Returns the shapes of all the weights, as a key for the cache of layouts."""
    return tuple(map(jnp.shape, jax.tree.leaves(weights)))
