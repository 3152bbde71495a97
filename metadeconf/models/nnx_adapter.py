"""Runs an unmodified Flax NNX module as a model. Its weights are the starting point."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from metadeconf.model import Taps
from metadeconf.models.layers import task_batch_norm, uses_running_average


class NnxModel:
    def __init__(self, module: nnx.Module, call_arguments: Mapping[str, Any]) -> None:
        # The clone keeps later changes to the user's module out of the learner.
        pieces: Any = nnx.split(nnx.clone(module), nnx.Param, nnx.RngState, ...)
        self._graph, self._weights, self._streams, self._constants = pieces
        self._call_arguments = call_arguments

    def init(self, x: jax.Array, taps: Taps) -> tuple[Any, Any]:
        return self._weights, self._constants

    def apply(self, weights: Any, constants: Any, x: jax.Array, taps: Taps) -> Any:
        module = nnx.merge(self._graph, weights, self._streams, constants, copy=True)
        streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey)]
        for index, stream in enumerate(streams):
            stream.set_value(jax.random.fold_in(taps.key, index))

        def replace(path: Any, node: Any) -> Any:
            if isinstance(node, nnx.BatchNorm):
                return _TaskBatchNorm(node, taps)
            if isinstance(node, nnx.Dropout) and not taps.training:
                node.rate = 0.0
            if isinstance(node, nnx.MultiHeadAttention) and not taps.training:
                node.dropout_rate = 0.0
            return node

        return nnx.recursive_map(replace, module)(x, **self._call_arguments)


class _TaskBatchNorm(nnx.Module):
    def __init__(self, layer: nnx.BatchNorm, taps: Taps) -> None:
        self.layer = layer
        self.normalise = lambda x, scale, bias: task_batch_norm(layer, x, scale, bias, taps)

    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        layer = self.layer
        if uses_running_average(layer, *args, **kwargs):
            return layer(x, *args, **kwargs)
        scale, bias = (None if value is None else value[...] for value in (layer.scale, layer.bias))
        return self.normalise(x, scale, bias)
