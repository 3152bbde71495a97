"""Runs an unmodified Flax Linen module as a model."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util

from metadeconf.base.episodes import Moments
from metadeconf.base.errors import InputError, require
from metadeconf.base.model import Averaging, Linear, Taps
from metadeconf.base.weight_names import by_name, in_model, overlay
from metadeconf.models.call_arguments import CallArguments, modes_for_testing
from metadeconf.models.convolution import fast_conv
from metadeconf.models.first_block import Convolved
from metadeconf.models.layers import (
    Site,
    feature_axes,
    has_usual_product,
    task_batch_norm,
    uses_running_average,
)
from metadeconf.models.low_rank_layers import with_factors
from metadeconf.models.modes import FlaxModel, Modes

# The name of a layer's temporary copy with another kernel, which must not go through the taps.
_TWIN = "metadeconf_twin"
# A layer's low-rank factors lie beside its kernel, so that `scan` slices them with it.
_FACTORS = "metadeconf_factors"
_PARAMS, _STATISTICS = "params", "batch_stats"
_DENSE = (nn.Dense, nn.DenseGeneral, nn.Einsum)
_PASSES = itertools.count()


class LinenModel(FlaxModel):
    """Adapts a Linen module, by intercepting its layers' calls.

    Without `variables`, an unbound module is initialised from the key.
    """

    def __init__(self, module: nn.Module, variables: Any, arguments: CallArguments) -> None:
        if module.scope is not None:
            module, bound = module.unbind()
            variables = bound if variables is None else variables
        require(
            variables is not None or not _holds_bound_module(module),
            f"{type(module).__name__} holds a module that is bound to variables, which Flax would "
            "draw anew; put them in the whole module's variables, and give those to from_flax.",
        )
        require(
            variables is None or (isinstance(variables, Mapping) and _PARAMS in variables),
            "variables must be all that module.apply takes, such as {'params': params}.",
        )
        self._variables = variables and flax.core.unfreeze(flax.core.freeze(variables))
        self._module = module
        # The bundled networks have no modes, which saves the trace that finds these.
        bundled = type(module).__module__.startswith("metadeconf.")
        super().__init__(arguments, Modes(silent=True) if bundled else None)

    @property
    def settings(self) -> tuple[Any, ...]:
        """Everything that the model was built from, by which learners are compared."""
        return self._module, self._variables, self._arguments

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        if (variables := self._variables) is None:
            arguments = self._arguments.for_pass(taps._replace(training=True))
            with nn.intercept_methods(
                functools.partial(_intercept, taps, Modes(not taps.training), {})
            ):
                variables = self._module.init(taps.key, x, **arguments)
        constants = dict(variables)
        weights = constants.pop(_PARAMS, {})
        self._arguments.check_test_mode(type(self._module).__name__, self, (weights, constants), x)
        return weights, constants

    def updated_constants(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        return overlay(constants, by_name(self._run(weights, constants, x, taps)[1]))

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        flat = traverse_util.flatten_dict({_PARAMS: weights, **constants})
        for layer, moments in statistics.items():
            for name, values in zip(("mean", "var"), moments, strict=True):
                path = (_STATISTICS, *filter(None, layer.split("/")), name)
                # Stacked layers share one path, so each gets the same values.
                shape = flat.get(path, values).shape
                flat[path] = jnp.resize(values, shape)
        return {_PARAMS: {}} | traverse_util.unflatten_dict(flat)

    def run_in(
        self,
        weights: Any,
        constants: Any,
        x: Any,
        taps: Taps,
        modes: Modes,
        call_arguments: CallArguments,
    ) -> tuple[Any, Any]:
        taps = taps._replace(frozen=taps.frozen and _STATISTICS in constants)
        weights = _with_factors(weights, taps)
        variables, arguments = {_PARAMS: weights, **constants}, call_arguments.for_pass(taps)
        variables.pop("perturbations", None)  # They are zeros with the shape of the first batch.
        # `nn.jit` would replay an earlier pass's taps, but it traces anew if this list differs.
        mutable = [*variables.keys() - {_PARAMS}, f"metadeconf_pass_{next(_PASSES)}"]
        try:
            # Flax serves every stream that is not named, "dropout" included, from "params".
            with nn.intercept_methods(functools.partial(_intercept, taps, modes, {})):
                return self._module.apply(variables, x, rngs=taps.key, mutable=mutable, **arguments)
        except (flax.errors.ScopeParamShapeError, flax.errors.ScopeParamNotFoundError) as error:
            raise InputError(
                f"The variables do not fit the module or the inputs: {error}"
            ) from error


def _with_factors(weights: Any, taps: Taps) -> Any:
    """Adds each layer's low-rank factors from `taps` to the weights, beside its kernel."""
    added = {
        (*filter(None, path.split("/")), _FACTORS): factors
        for path, factors in taps.factors.items()
        if factors
    }
    if not added:
        return weights
    return traverse_util.unflatten_dict(traverse_util.flatten_dict(weights) | added)


def _holds_bound_module(module: nn.Module) -> bool:
    """Returns whether any submodule in the module's fields is already bound to variables."""
    fields = (field.name for field in dataclasses.fields(module) if field.name != "parent")
    held = jax.tree.leaves([getattr(module, name) for name in fields])
    parts = [part for part in held if isinstance(part, nn.Module)]
    return any(part.scope is not None or _holds_bound_module(part) for part in parts)


def _intercept(
    taps: Taps,
    modes: Modes,
    convolutions: dict[int, Convolved],
    call: Callable[..., Any],
    args: Any,
    kwargs: Any,
    context: Any,
) -> Any:
    """Intercepts a Linen method, to route sites, linear layers and batch norm through the `taps`.

    It also turns dropout off if `modes` says so. `convolutions` collects the pass's `Conv` calls by
    the `id` of their outputs, so that a batch norm can find the call that gave its input.
    """
    layer = context.module  # A bound layer is this pass's own copy, so it may be changed.
    if modes.silent:
        _set_test_mode(layer)
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    # A subclass's own method runs as it is, and comes here again when it calls its parent's.
    owner, path = context.orig_method.func.__qualname__.rpartition(".")[0], "/".join(layer.path)
    if isinstance(layer, Site):
        return taps.site(path, call(*args, **kwargs))
    is_dense = any(isinstance(layer, kind) and owner == kind.__name__ for kind in _DENSE)
    if is_dense and path in taps.factors:
        call = with_factors(layer, path, layer.get_variable(_PARAMS, _FACTORS), call)
    if type(layer) in (nn.Dense, nn.Conv) and layer.name != _TWIN:
        if type(layer) is nn.Conv and layer.conv_general_dilated is None:
            object.__setattr__(layer, "conv_general_dilated", fast_conv)
        inputs = taps.before_linear(in_model(layer.path), args[0] if args else kwargs["inputs"])
        outputs = call(inputs)
        if type(layer) is nn.Conv:
            convolutions[id(outputs)] = Convolved(inputs, _kernel_of(layer), outputs)
        return taps.linear(_linear(layer, inputs, outputs))
    if isinstance(layer, nn.Dropout) and owner == "Dropout" and modes.silent:
        return args[0] if args else kwargs["inputs"]
    if isinstance(layer, nn.MultiHeadDotProductAttention) and modes.silent:
        object.__setattr__(layer, "dropout_rate", 0.0)
    if isinstance(layer, nn.BatchNorm) and owner in ("BatchNorm", "PooledBatchNorm"):
        x = args[0] if args else kwargs["x"]
        if taps.frozen:
            object.__setattr__(layer, "use_running_average", None)
            return call(x, use_running_average=True)
        running = uses_running_average(layer, *args[1:], **kwargs)
        if path in modes.task_norms or not running:
            shape_and_dtype = (
                [x.shape[axis] for axis in feature_axes(layer, x)],
                layer.param_dtype,
            )
            scale = (
                layer.param("scale", layer.scale_init, *shape_and_dtype)
                if layer.use_scale
                else None
            )
            bias = (
                layer.param("bias", layer.bias_init, *shape_and_dtype) if layer.use_bias else None
            )
            averaging = Averaging(layer.momentum, running and modes.averages, _averages_of(layer))
            mask, convolved = kwargs.get("mask"), convolutions.get(id(x))
            return task_batch_norm(layer, path, x, scale, bias, mask, taps, averaging, convolved)
    return call(*args, **kwargs)


def _averages_of(layer: nn.Module) -> Moments | None:
    """Returns a batch norm layer's running mean and variance, or None if it has none."""
    if not layer.has_variable(_STATISTICS, "mean"):
        return None
    return nn.unbox(
        (layer.get_variable(_STATISTICS, "mean"), layer.get_variable(_STATISTICS, "var"))
    )


def _set_test_mode(layer: nn.Module) -> None:
    """Puts a layer's switches in test mode, including those in a config dataclass that it holds."""
    fields = {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}
    changes = modes_for_testing(fields)
    for name, value in fields.items():
        is_settings = dataclasses.is_dataclass(value) and not isinstance(value, nn.Module | type)
        if is_settings and (modes := modes_for_testing(getattr(value, "__dict__", {}))):
            changes[name] = dataclasses.replace(value, **modes)
    for name, value in changes.items():
        object.__setattr__(layer, name, value)


def _kernel_of(layer: nn.Module) -> jax.Array:
    """Returns a layer's kernel, without any partitioning metadata."""
    return nn.unbox(layer.get_variable(_PARAMS, "kernel"))


def _linear(layer: Any, inputs: jax.Array, outputs: jax.Array) -> Linear:
    """Describes a call of a `Dense` or `Conv` layer for `taps.linear`."""

    def with_kernel(kernel: jax.Array) -> jax.Array:
        twin = layer.clone(name=_TWIN, use_bias=False)
        return twin.apply({_PARAMS: {"kernel": kernel}}, inputs)

    plain = inputs if type(layer) is nn.Dense and has_usual_product(layer) else None
    bias = nn.unbox(layer.get_variable(_PARAMS, "bias")) if layer.use_bias else None
    return Linear(in_model(layer.path), outputs, _kernel_of(layer).shape, with_kernel, plain, bias)
