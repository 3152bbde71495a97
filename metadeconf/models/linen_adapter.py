"""Runs an unmodified Flax Linen module as a model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn

from metadeconf.model import Linear, Taps
from metadeconf.models.convolution import fast_conv
from metadeconf.models.layers import (
    Site,
    dense_inputs,
    feature_axes,
    task_batch_norm,
    uses_running_average,
)
from metadeconf.weights import in_model

# Names the copy of a layer that runs another kernel, which is no layer of the model.
_TWIN = "metadeconf_twin"


@dataclasses.dataclass(frozen=True, eq=False)
class LinenModel:
    module: nn.Module
    call_arguments: Mapping[str, Any]

    def init(self, x: jax.Array, taps: Taps) -> tuple[Any, Any]:
        with nn.intercept_methods(functools.partial(_intercept, taps)):
            variables = dict(self.module.init(taps.key, x, **self.call_arguments))
        return variables.pop("params", {}), variables

    def apply(self, weights: Any, constants: Any, x: jax.Array, taps: Taps) -> Any:
        # Flax serves every stream that is not named, "dropout" included, from "params".
        with nn.intercept_methods(functools.partial(_intercept, taps)):
            return self.module.apply(
                {"params": weights, **constants}, x, rngs=taps.key, **self.call_arguments
            )


def _intercept(taps: Taps, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module  # A bound layer is this pass's own copy, so it may be changed.
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    if isinstance(layer, Site):
        return taps.site("/".join(layer.path), call(*args, **kwargs))
    if type(layer) in (nn.Dense, nn.Conv) and layer.name != _TWIN:
        if type(layer) is nn.Conv and layer.conv_general_dilated is None:
            object.__setattr__(layer, "conv_general_dilated", fast_conv)
        return taps.linear(_linear(layer, call(*args, **kwargs), args, kwargs))
    if isinstance(layer, nn.Dropout) and not taps.training:
        return args[0] if args else kwargs["inputs"]
    if isinstance(layer, nn.MultiHeadDotProductAttention) and not taps.training:
        object.__setattr__(layer, "dropout_rate", 0.0)
    if isinstance(layer, nn.BatchNorm) and not uses_running_average(layer, *args[1:], **kwargs):
        x = args[0] if args else kwargs["x"]
        like = ([x.shape[axis] for axis in feature_axes(layer, x)], layer.param_dtype)
        scale = layer.param("scale", layer.scale_init, *like) if layer.use_scale else None
        bias = layer.param("bias", layer.bias_init, *like) if layer.use_bias else None
        return task_batch_norm(layer, x, scale, bias, taps)
    return call(*args, **kwargs)


def _linear(layer: Any, outputs: jax.Array, args: Any, kwargs: Any) -> Linear:
    def with_kernel(kernel: jax.Array) -> jax.Array:
        twin = layer.clone(name=_TWIN, use_bias=False)
        return twin.apply({"params": {"kernel": kernel}}, *args, **kwargs)

    kernel = nn.unbox(layer.get_variable("params", "kernel"))
    inputs = dense_inputs(layer, *args, **kwargs) if type(layer) is nn.Dense else None
    bias = nn.unbox(layer.get_variable("params", "bias")) if layer.use_bias else None
    return Linear(in_model(layer.path), outputs, kernel.shape, with_kernel, inputs, bias)
