"""Runs a pair of plain functions as a model."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, nnx
from flax import linen as nn

from metadeconf.base.episodes import Moments
from metadeconf.base.errors import InputError, require
from metadeconf.base.model import Model, Taps
from metadeconf.base.weight_names import by_name, overlay, shapes_of


@dataclasses.dataclass(frozen=True)
class FunctionModel(Model):
    """Adapts an `(init, apply)` pair of functions to a `Model`.

    Floating-point arrays from `init_weights` are learned. Integer arrays, and Flax variables that
    are not parameters, are constants.
    """

    init_weights: Callable[[jax.Array, Any], Any]
    apply_weights: Callable[..., Any]

    def init(self, x: Any, taps: Taps) -> tuple[Any, Any]:
        collections = {"batch_stats"}

        def watch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            result = call(*args, **kwargs)
            if context.module.scope is not None:
                collections.update(set(context.module.scope.root.variables()) - {"params"})
            return result

        with nn.intercept_methods(watch):
            tree = self.init_weights(taps.key, x)
        named = by_name(tree)
        for name, leaf in named.items():
            require(
                isinstance(leaf, int | float) or hasattr(leaf, "dtype"),
                f"init returned {leaf!r} at {name}; return arrays alone, and keep the rest in a "
                "closure, as with equinox.partition.",
            )
        try:  # `init` may just return stored variables, so `apply` is traced for collections too.
            with nn.intercept_methods(watch):
                jax.eval_shape(lambda tree: self.apply(tree, None, x, taps), shapes_of(tree))
        except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
            raise InputError(
                "The pair's apply needs a key or updates its variables, which it cannot do here; "
                "give the Flax module itself, or md.models.from_flax(module, ...)."
            ) from error
        nnx_constants = _nnx_constants(tree)
        learned = {
            name
            for name, leaf in named.items()
            if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
            and collections.isdisjoint(name.split("/"))
            and name not in nnx_constants
        }
        if len(learned) == len(named):
            return tree, None
        return overlay(tree, dict.fromkeys(named.keys() - learned)), overlay(
            tree, dict.fromkeys(learned)
        )

    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        offered = {"key": taps.key, "training": taps.training}
        parameters = list(inspect.signature(self.apply_weights).parameters.values())[2:]
        required = [
            parameter.name
            for parameter in parameters
            if parameter.name in offered and parameter.default is parameter.empty
        ]
        return self.apply_weights(
            self.export(weights, constants, {}), x, **{name: offered[name] for name in required}
        )

    def export(self, weights: Any, constants: Any, statistics: Mapping[str, Moments]) -> Any:
        if constants is None:
            return weights
        return jax.tree.map(
            lambda weight, constant: constant if weight is None else weight,
            weights,
            constants,
            is_leaf=lambda leaf: leaf is None,
        )


def _nnx_constants(tree: Any) -> set[str]:
    """Returns the names of NNX variables that are not parameters, such as running averages."""

    def is_constant(node: Any) -> bool:
        return isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)

    only = jax.tree.map(lambda node: node if is_constant(node) else None, tree, is_leaf=is_constant)
    return set(by_name(only))
