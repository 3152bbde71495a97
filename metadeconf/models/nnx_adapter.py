"""Runs an unmodified Flax NNX module as a model. Its weights are the starting point."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from metadeconf.model import Linear, Taps
from metadeconf.models.convolution import fast_conv
from metadeconf.models.layers import dense_inputs, task_batch_norm, uses_running_average
from metadeconf.weights import in_model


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
                return _Wrapped(node, functools.partial(_normalise, taps))
            if type(node) is nnx.Conv and node.conv_general_dilated is jax.lax.conv_general_dilated:
                node.conv_general_dilated = fast_conv
            if type(node) in (nnx.Linear, nnx.Conv):
                return _Wrapped(node, functools.partial(_run_linear, taps, in_model(path)))
            if isinstance(node, nnx.Dropout) and not taps.training:
                node.rate = 0.0
            if isinstance(node, nnx.MultiHeadAttention) and not taps.training:
                node.dropout_rate = 0.0
            return node

        return nnx.recursive_map(replace, module)(x, **self._call_arguments)


class _Wrapped(nnx.Module):
    """Stands in for a layer, and sends its calls through `run(layer, ...)`."""

    def __init__(self, layer: nnx.Module, run: Callable[..., jax.Array]) -> None:
        self.wrapped_layer = layer
        self.run = lambda *args, **kwargs: run(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        return self.run(self.wrapped_layer, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # A model may read a layer's sizes, or tie another layer to its kernel.
        return getattr(object.__getattribute__(self, "wrapped_layer"), name)


def _normalise(taps: Taps, layer: Any, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    if uses_running_average(layer, *args, **kwargs):
        return layer(x, *args, **kwargs)
    scale, bias = (None if value is None else value[...] for value in (layer.scale, layer.bias))
    return task_batch_norm(layer, x, scale, bias, taps)


def _run_linear(taps: Taps, name: str, layer: Any, *args: Any, **kwargs: Any) -> jax.Array:
    def with_kernel(kernel: jax.Array) -> jax.Array:
        twin = nnx.clone(layer)
        twin.kernel.set_value(kernel)
        if twin.bias is not None:
            twin.bias.set_value(jnp.zeros_like(twin.bias[...]))
        return twin(*args, **kwargs)

    outputs = layer(*args, **kwargs)
    inputs = dense_inputs(layer, *args, **kwargs) if type(layer) is nnx.Linear else None
    bias = None if layer.bias is None else layer.bias[...]
    return taps.linear(Linear(name, outputs, layer.kernel.shape, with_kernel, inputs, bias))
