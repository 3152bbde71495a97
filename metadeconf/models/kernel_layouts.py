"""Finds how a model uses its kernels: which axes are layers, inputs and outputs."""

import itertools
import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from metadeconf.base.episodes import length
from metadeconf.base.model import Model, plain_taps
from metadeconf.base.weight_names import by_name, shapes_of
from metadeconf.models.dataflow import Use, uses_of

_MARK = "metadeconf kernel "


class KernelLayout(NamedTuple):
    """Describes a weight as a stack of matrices.

    Attributes:
        stacked: The axes along which it holds several layers, as under `scan` or `vmap`.
        matrix: The numbers of inputs and outputs of one layer, if that has at least two axes.
        layer: The path of a Flax dense layer, if nothing but that layer's product uses the weight.
    """

    stacked: tuple[int, ...]
    matrix: tuple[int, int] | None
    layer: str | None = None

    @classmethod
    def squarest(cls, shape: tuple[int, ...], stacked: tuple[int, ...] = ()) -> "KernelLayout":
        """Guesses a layout, by splitting the axes where inputs plus outputs are fewest."""
        sizes = [size for axis, size in enumerate(shape) if axis not in stacked]
        splits = ((math.prod(sizes[:cut]), math.prod(sizes[cut:])) for cut in range(1, len(sizes)))
        return cls(stacked, min(splits, key=sum, default=None))


def kernel_layouts(model: Model, weights: Any, constants: Any, x: Any) -> dict[str, KernelLayout]:
    """Traces one training pass, and returns the layout of each weight, by name."""
    named = by_name(weights)
    marking = dict.fromkeys(map(_layer_of, named))
    taps = plain_taps(length(x), training=True)._replace(factors=marking)

    def run(weights: Any, constants: Any, x: Any) -> Any:
        return model.apply(weights, constants, x, taps)

    trace = jax.make_jaxpr(run)(*shapes_of((weights, constants, x)))
    return {
        name: _layout(_layer_of(name), jnp.shape(weight), uses)
        for (name, weight), uses in zip(named.items(), uses_of(trace.jaxpr), strict=False)
    }


def marked(path: str, kernel: jax.Array) -> jax.Array:
    """Tags a kernel with its layer's path and its shape, for `kernel_layouts` to find."""
    return checkpoint_name(kernel, _MARK + json.dumps([path, kernel.shape]))


def _layer_of(weight: str) -> str:
    """Returns the path of the layer that holds the weight of that name."""
    return weight.removesuffix("/value").rpartition("/")[0]


def _layout(layer: str, shape: tuple[int, ...], uses: Iterable[Use]) -> KernelLayout:
    """Returns the layout on which all of a weight's uses agree, or else the squarest one."""
    layouts = {_layout_in(layer, shape, use) for use in uses}
    if len(layouts) == 1:
        return layouts.pop()
    stacks = {layout.stacked for layout in layouts}
    return KernelLayout.squarest(shape, stacks.pop() if len(stacks) == 1 else ())


def _layout_in(layer: str, shape: tuple[int, ...], use: Use) -> KernelLayout:
    """Returns the layout that one use implies: exact if its layer marked it, or else a guess."""

    def all_but(layer_axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted(set(range(len(shape))) - set(layer_axes)))

    free = sorted(set(use.axes) - set(use.batched))
    if use.name and use.name.startswith(_MARK):
        path, layer_shape = json.loads(use.name.removeprefix(_MARK))
        # Under `vmap` the layer has seen fewer axes than the product has.
        input_axes, summed = len(use.summed), tuple(sorted(use.summed))
        fitting = [
            layer_axes
            for layer_axes in itertools.combinations(free, len(layer_shape))
            if [shape[axis] for axis in layer_axes] == layer_shape
            and layer_axes[:input_axes] == summed
        ]
        if path == layer and fitting:
            matrix = math.prod(layer_shape[:input_axes]), math.prod(layer_shape[input_axes:])
            return KernelLayout(all_but(fitting[0]), matrix, layer if len(fitting) == 1 else None)
    return KernelLayout.squarest(shape, all_but(free))
