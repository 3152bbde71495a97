"""Picks the adapter for whatever the user passes as a model."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from flax import nnx

from metadeconf.errors import InputError, require
from metadeconf.model import Model, Taps
from metadeconf.models.linen_adapter import LinenModel
from metadeconf.models.nnx_adapter import NnxModel
from metadeconf.models.pretrained import Frozen


@dataclasses.dataclass(frozen=True)
class FunctionModel:
    init_weights: Callable[[jax.Array, jax.Array], Any]
    apply_weights: Callable[[Any, jax.Array], jax.Array]

    def init(self, x: jax.Array, taps: Taps) -> tuple[Any, Any]:
        return self.init_weights(taps.key, x), None

    def apply(self, weights: Any, constants: Any, x: jax.Array, taps: Taps) -> jax.Array:
        return self.apply_weights(weights, x)


def from_flax(module: nn.Module | nnx.Module, **call_arguments: Any) -> Model:
    """Wraps a module whose `__call__` takes more than the rows: `from_flax(net, train=True)`."""
    require(
        isinstance(module, nn.Module | nnx.Module) and callable(module),
        f"The model is {module!r}; give an instance of a Flax Linen or NNX module, such as "
        "md.models.mlp((40, 40)), or a pair (init(key, x), apply(weights, x)).",
    )
    try:
        inspect.signature(type(module).__call__).bind(module, "rows", **call_arguments)
    except TypeError as error:
        raise InputError(
            f"{type(module).__name__} cannot be called on rows ({error}); give its further "
            "arguments as in md.models.from_flax(module, train=True)."
        ) from error
    if isinstance(module, nn.Module):
        return LinenModel(module, call_arguments)
    return NnxModel(module, call_arguments)


def frozen(model: Any) -> Model:
    """A model that keeps its first weights, such as an NNX module that you trained before."""
    return Frozen(as_model(model))


def as_model(model: Any) -> Model:
    if isinstance(model, LinenModel | NnxModel | Frozen):
        return model
    if isinstance(model, tuple | list) and len(model) == 2 and all(map(callable, model)):
        return FunctionModel(*model)
    return from_flax(model)
