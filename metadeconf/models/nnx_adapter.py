"""Runs an unmodified Flax NNX module as a model. Its weights are the starting point."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from metadeconf.base.episodes import Moments, length
from metadeconf.base.errors import require
from metadeconf.base.model import Linear, Model, Taps, plain_taps
from metadeconf.base.weight_names import by_name, in_model, overlay
from metadeconf.models.call_arguments import CallArguments, modes_for_testing, reseed
from metadeconf.models.convolution import fast_conv
from metadeconf.models.layers import (
    dense_inputs,
    norms_of_training,
    task_batch_norm,
    uses_running_average,
)

_KINDS = (nnx.Param, nnx.RngState, ...)


class NnxModel(Model):
    def __init__(self, module: nnx.Module, variables: Any, arguments: CallArguments) -> None:
        # The clone keeps later changes to the user's module out of the learner.
        module = nnx.clone(module)
        pieces: Any = nnx.split(module, *_KINDS)
        self._graph, self._weights, self._streams, self._constants = pieces
        if variables is not None:
            self._weights, self._constants = _with_values(variables, *pieces[1:])
        self._arguments, self._name = arguments, type(module).__name__
        self._task_norms: list[str] | None = None

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        variables = self._weights, self._constants
        self._arguments.check_test_mode(
            self._name, lambda key: self.apply(*variables, x, plain_taps(length(x), key))
        )
        return variables

    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        return self._tapped(weights, constants, x, taps)(x, **self._arguments.for_pass(taps))

    def updated_constants(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        module = self._tapped(weights, constants, x, taps)
        module(x, **self._arguments.for_pass(taps))
        return overlay(constants, by_name(nnx.state(module, *_KINDS)[-1]))

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        module = nnx.merge(self._graph, weights, self._streams, constants, copy=True)
        for path, node in nnx.iter_graph(module):
            if isinstance(node, nnx.BatchNorm) and (moments := statistics.get(_joined(path))):
                for stored, values in zip((node.mean, node.var), moments, strict=True):
                    stored.set_value(values.reshape(stored.shape))
        return nnx.state(module, nnx.Not(nnx.RngState))

    def _tapped(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        """Makes this pass's own copy of the module, whose layers call the `taps`."""
        module = nnx.merge(self._graph, weights, self._streams, constants, copy=True)
        reseed(module, taps.key)
        task_norms = () if taps.training else self._norms_of_training(weights, constants, x)
        for path, node in list(nnx.iter_graph(module)):
            if isinstance(node, nnx.Module) and not taps.training:
                _stop_noise(node)
            if isinstance(node, nnx.BatchNorm):
                _route(
                    node,
                    nnx.BatchNorm,
                    functools.partial(_normalise, taps, _joined(path), task_norms),
                )
            if type(node) is nnx.Conv and node.conv_general_dilated is jax.lax.conv_general_dilated:
                node.conv_general_dilated = fast_conv
            if type(node) in (nnx.Linear, nnx.Conv):
                _route(node, type(node), functools.partial(_run_linear, taps, in_model(path)))
        return module

    def _norms_of_training(self, weights: Any, constants: Any, x: Any) -> list[str]:
        """Batch norm layers that take a task's statistics in training do so at test time too."""
        if self._task_norms is None:
            self._task_norms = norms_of_training(self, weights, constants, x)
        return self._task_norms


def _with_values(variables: Any, weights: Any, streams: Any, constants: Any) -> tuple[Any, Any]:
    """Puts the arrays of an NNX state, or of its plain dict, in place of a module's own."""

    def named(tree: Any) -> dict[str, Any]:
        return {name.removesuffix("/value"): leaf for name, leaf in by_name(tree).items()}

    given, known = named(variables), named(weights) | named(streams) | named(constants)
    wrong = [name for name in named(weights) if name not in given]
    wrong += [
        name for name in given if name not in known or jnp.shape(given[name]) != known[name].shape
    ]
    require(
        not wrong,
        f"The variables do not fit the module at {', '.join(wrong[:3])}; give all of "
        "nnx.state(module), or put some in with nnx.update and give the module alone.",
    )
    values = given | {f"{name}/value": leaf for name, leaf in given.items()}
    return overlay(weights, values), overlay(constants, values)


def _joined(path: Any) -> str:
    return "/".join(map(str, path))


def _stop_noise(node: Any) -> None:
    for name, mode in modes_for_testing(vars(node)).items():
        setattr(node, name, mode)
    if isinstance(node, nnx.Dropout):
        node.rate = 0.0
    if isinstance(node, nnx.MultiHeadAttention):
        node.dropout_rate = 0.0


def _route(layer: Any, stock: Any, run: Callable[..., jax.Array]) -> None:
    """Sends the `stock` class's calls through `run(layer, call, ...)`. A wrapper would move the
    layer's variables to other paths, by which weight norm and its like find them."""
    kind: Any = type(layer)
    object.__setattr__(layer, "__class__", _routed_class(kind, stock))
    layer.metadeconf_run = lambda *args, **kwargs: run(*args, **kwargs)


@functools.cache
def _routed_class(kind: type, stock: Any) -> type:
    def call(layer: Any, *args: Any, **kwargs: Any) -> jax.Array:
        return layer.metadeconf_run(layer, stock.__call__, *args, **kwargs)

    routed = type(stock)(stock.__name__, (stock,), {"__call__": call})
    # A subclass's own method runs as it is, and is routed when it calls its parent's.
    return routed if kind is stock else type(stock)(kind.__name__, (kind, routed), {})


def _normalise(
    taps: Taps,
    name: str,
    task_norms: Collection[str],
    layer: Any,
    call: Callable[..., jax.Array],
    x: jax.Array,
    *args: Any,
    **kwargs: Any,
) -> jax.Array:
    if taps.frozen or (name not in task_norms and uses_running_average(layer, *args, **kwargs)):
        return call(layer, x, use_running_average=True)
    scale, bias = (None if value is None else value[...] for value in (layer.scale, layer.bias))
    return task_batch_norm(layer, name, x, scale, bias, kwargs.get("mask"), taps)


def _run_linear(
    taps: Taps,
    name: str,
    layer: Any,
    call: Callable[..., jax.Array],
    inputs: jax.Array,
    *args: Any,
    **kwargs: Any,
) -> jax.Array:
    inputs = taps.before_linear(name, inputs)

    def with_kernel(kernel: jax.Array) -> jax.Array:
        twin = nnx.clone(layer)
        twin.kernel.set_value(kernel)
        if twin.bias is not None:
            twin.bias.set_value(jnp.zeros_like(twin.bias[...]))
        return call(twin, inputs, *args, **kwargs)

    outputs = call(layer, inputs, *args, **kwargs)
    plain = dense_inputs(layer, inputs) if isinstance(layer, nnx.Linear) else None
    bias = None if layer.bias is None else layer.bias[...]
    return taps.linear(Linear(name, outputs, layer.kernel.shape, with_kernel, plain, bias))
