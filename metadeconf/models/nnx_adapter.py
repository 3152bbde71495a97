"""Runs an unmodified Flax NNX module as a model. Its weights are the starting point."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from metadeconf.base.episodes import Moments
from metadeconf.base.errors import require
from metadeconf.base.model import Averaging, Factors, Linear, Taps
from metadeconf.base.weight_names import by_name, in_model, overlay
from metadeconf.models.call_arguments import CallArguments, modes_for_testing, reseed
from metadeconf.models.convolution import fast_conv
from metadeconf.models.layers import (
    Site,
    has_usual_product,
    task_batch_norm,
    uses_running_average,
)
from metadeconf.models.low_rank_layers import with_factors
from metadeconf.models.modes import FlaxModel, Modes

_KINDS = (nnx.Param, nnx.RngState, ...)
_LINEAR = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv)


class NnxModel(FlaxModel):
    """Adapts an NNX module. `wrt` filters the parameters that learn; the others are constants."""

    def __init__(
        self, module: nnx.Module, variables: Any, arguments: CallArguments, wrt: Any = None
    ) -> None:
        # The clone keeps later changes to the user's module out of the learner.
        module = nnx.clone(module)
        pieces: Any = nnx.split(module, *_KINDS)
        self._graph, self._weights, self._streams, self._constants = pieces
        if variables is not None:
            self._weights, self._constants = _with_values(variables, *pieces[1:])
        super().__init__(arguments)
        self._name = type(module).__name__
        has_adapters = bool(nnx.filter_state(self._weights, nnx.LoRAParam))
        self._wrt = wrt or (nnx.LoRAParam if has_adapters else nnx.Param)
        require(
            wrt is None or nnx.filter_state(self._weights, wrt),
            f"wrt is {wrt!r}, which selects none of the parameters of {self._name}.",
        )

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        learned, frozen = nnx.split_state(
            self._weights, nnx.Param if taps.earlier_layout else self._wrt, ...
        )
        variables = learned, nnx.merge_state(self._constants, frozen)
        self._arguments.check_test_mode(self._name, self, variables, x)
        return variables

    def updated_constants(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        module = self._run(weights, constants, x, taps)[1]
        return overlay(constants, by_name(nnx.state(module, *_KINDS)[-1]))

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        module = nnx.merge(self._graph, weights, self._streams, constants, copy=True)
        for path, node in nnx.iter_graph(module):
            if isinstance(node, nnx.BatchNorm) and (moments := statistics.get(_joined(path))):
                for stored, values in zip((node.mean, node.var), moments, strict=True):
                    stored.set_value(jnp.resize(values, stored.shape))
        return nnx.state(module, nnx.Not(nnx.RngState))

    def run_in(
        self,
        weights: Any,
        constants: Any,
        x: Any,
        taps: Taps,
        modes: Modes,
        call_arguments: CallArguments,
    ) -> tuple[Any, nnx.Module]:
        """Runs this pass's own copy of the module, whose layers call the `taps`."""
        module = nnx.merge(self._graph, weights, self._streams, constants, copy=True)
        reseed(module, taps.key)
        for path, node in list(nnx.iter_graph(module)):
            if isinstance(node, nnx.Module):
                _tap(node, path, taps, modes)
        with nn.intercept_methods(functools.partial(_at_site, taps)):
            return module(x, **call_arguments.for_pass(taps)), module


def _tap(node: Any, path: tuple[Any, ...], taps: Taps, modes: Modes) -> None:
    """Modifies one layer of a pass's copy of the module, so that it calls the `taps`."""
    name, kind = _joined(path), type(node)
    if modes.silent:
        _stop_noise(node)
    for attribute, site in list(vars(node).items()):
        if isinstance(site, Site) and site.name is None:
            setattr(node, attribute, Site(name=_joined((*path, attribute))))
    if isinstance(node, nnx.BatchNorm):
        _route(node, nnx.BatchNorm, functools.partial(_normalise, taps, name, modes))
    if kind is nnx.Conv and node.conv_general_dilated is jax.lax.conv_general_dilated:
        node.conv_general_dilated = fast_conv
    stock = next((stock for stock in _LINEAR if isinstance(node, stock)), None)
    has_lora = stock not in (None, nnx.Conv) and name in taps.factors
    if has_lora and (factors := taps.factors[name]):
        # As variables of the kernel's kind, they are sliced with it by `scan` and `vmap`.
        node.metadeconf_down, node.metadeconf_up = map(type(node.kernel), factors)
    if has_lora or kind in (nnx.Linear, nnx.Conv):
        is_tapped = kind in (nnx.Linear, nnx.Conv)
        _route(node, stock, functools.partial(_run_layer, taps, path, has_lora, is_tapped))


def _at_site(taps: Taps, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Intercepts a Linen `Site` that is used in an NNX module, and calls `taps.site` for it."""
    site, values = context.module, call(*args, **kwargs)
    if not isinstance(site, Site) or site.scope is not None or taps.earlier_layout:
        return values
    require(site.name, 'A Site in an NNX module needs a name, as in Site(name="block1").')
    return taps.site(str(site.name), values)


def _with_values(variables: Any, weights: Any, streams: Any, constants: Any) -> tuple[Any, Any]:
    """Returns a module's weights and constants, filled from an NNX state or its plain dict."""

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
    """Joins an NNX path into a name, such as "layers/0"."""
    return "/".join(map(str, path))


def _stop_noise(node: Any) -> None:
    """Puts one layer's switches in test mode, and turns its dropout off."""
    for name, mode in modes_for_testing(vars(node)).items():
        setattr(node, name, mode)
    if isinstance(node, nnx.Dropout):
        node.rate = 0.0
    if isinstance(node, nnx.MultiHeadAttention):
        node.dropout_rate = 0.0


def _route(layer: Any, stock: Any, run: Callable[..., jax.Array]) -> None:
    """Redirects a layer's calls of its Flax class `stock` to `run(layer, call, ...)`.

    It changes the layer's class, since a wrapper would move the variables to other paths, and
    layers such as weight norm find them by path.
    """
    kind: Any = type(layer)
    object.__setattr__(layer, "__class__", _routed_class(kind, stock))
    layer.metadeconf_run = lambda *args, **kwargs: run(*args, **kwargs)


@functools.cache
def _routed_class(kind: type, stock: Any) -> type:
    """Returns a subclass of `kind` in which `stock.__call__` goes through `metadeconf_run`."""

    def call(layer: Any, *args: Any, **kwargs: Any) -> jax.Array:
        return layer.metadeconf_run(layer, stock.__call__, *args, **kwargs)

    routed = type(stock)(stock.__name__, (stock,), {"__call__": call})
    # A subclass's own method runs as it is, and is routed when it calls its parent's.
    return routed if kind is stock else type(stock)(kind.__name__, (kind, routed), {})


def _normalise(
    taps: Taps,
    name: str,
    modes: Modes,
    layer: Any,
    call: Callable[..., jax.Array],
    x: jax.Array,
    *args: Any,
    **kwargs: Any,
) -> jax.Array:
    """Runs an NNX `BatchNorm` with the task's statistics, unless its averages are fixed."""
    running = uses_running_average(layer, *args, **kwargs)
    if taps.frozen or (running and name not in modes.task_norms):
        return call(layer, x, use_running_average=True)
    scale, bias = (None if value is None else value[...] for value in (layer.scale, layer.bias))
    initial_averages = layer.mean[...], layer.var[...]
    averaging = Averaging(layer.momentum, running and modes.averages, initial_averages)
    return task_batch_norm(layer, name, x, scale, bias, kwargs.get("mask"), taps, averaging)


def _run_layer(
    taps: Taps,
    path: tuple[Any, ...],
    has_lora: bool,
    is_tapped: bool,
    layer: Any,
    call: Callable[..., jax.Array],
    inputs: jax.Array,
    *args: Any,
    **kwargs: Any,
) -> jax.Array:
    """Runs a dense or convolutional layer, with any low-rank change and through the `taps`."""
    name = in_model(path)
    layer_call: Callable[..., jax.Array] = functools.partial(call, layer)
    if has_lora:
        factors = None
        if hasattr(layer, "metadeconf_down"):
            factors = Factors(layer.metadeconf_down[...], layer.metadeconf_up[...])
        layer_call = with_factors(layer, _joined(path), factors, layer_call)
    if not is_tapped:
        return layer_call(inputs, *args, **kwargs)
    inputs = taps.before_linear(name, inputs)

    def with_kernel(kernel: jax.Array) -> jax.Array:
        twin = nnx.clone(layer)
        twin.kernel.set_value(kernel)
        if twin.bias is not None:
            twin.bias.set_value(jnp.zeros_like(twin.bias[...]))
        return call(twin, inputs, *args, **kwargs)

    outputs = layer_call(inputs, *args, **kwargs)
    plain = inputs if isinstance(layer, nnx.Linear) and has_usual_product(layer) else None
    bias = None if layer.bias is None else layer.bias[...]
    return taps.linear(Linear(name, outputs, layer.kernel.shape, with_kernel, plain, bias))
