"""Weights by name, such as "model/Dense_0/kernel", whatever tree a model keeps them in."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax import nnx

MODEL = "model"
HEAD = "head"

Named = dict[str, Any]


def by_name(tree: Any, separator: str = "/", is_leaf: Any = None) -> Named:
    """Flattens a pytree into a dict from each leaf's path to the leaf."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=separator): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def boxes_by_name(tree: Any) -> Named:
    """Returns Flax's wrappers around weights, by name: NNX variables and annotated Linen weights.

    Each of these boxes holds one array, in a field named "value".
    """

    def is_box(node: Any) -> bool:
        return isinstance(node, nnx.Variable | nn.Partitioned)

    return {name: node for name, node in by_name(tree, is_leaf=is_box).items() if is_box(node)}


def overlay(tree: Any, named: Mapping[str, Any]) -> Any:
    """Returns a copy of `tree` in which the leaves named in `named` have those new values."""
    leaves = [named.get(name, leaf) for name, leaf in by_name(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def differing(tree: Any, other: Any) -> Named:
    """Returns, by name, the leaves of `tree` that are not the same objects as those of `other`."""
    others = by_name(other)
    return {name: leaf for name, leaf in by_name(tree).items() if leaf is not others[name]}


def shapes_of(tree: Any) -> Any:
    """Returns stand-ins for a tree's arrays, which have their shapes and types but no devices."""
    types = jax.tree.map(jax.typeof, tree)
    return jax.tree.map(
        lambda array_type: jax.ShapeDtypeStruct(array_type.shape, array_type.dtype), types
    )


def is_under(name: str, patterns: Iterable[str]) -> bool:
    """Tells whether a pattern names this weight, or a layer or module that holds it.

    >>> is_under("model/Dense_10/bias", ["model/Dense_1"]), is_under("head/bias", ["*/bias"])
    (False, True)
    """
    return any(fnmatch.fnmatchcase(f"{name}/", f"{pattern}/*") for pattern in patterns)


def in_model(path: Iterable[object]) -> str:
    """Returns the full name of a path inside the model."""
    return "/".join([MODEL, *map(str, path)])
