"""Runs the library's programs on a mesh of the caller's, in the shardings that they are given.

Inside a program all of the mesh's axes are automatic, so that no method needs annotations. The
compiler then keeps tasks and weights where they lie, and the results get the caller's types back.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import jax
from flax import linen as nn
from flax import nnx
from jax.experimental.shard_alike import shard_alike
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from metadeconf.base.episodes import Episodes
from metadeconf.base.learner import Learner
from metadeconf.base.state import Adapted, State
from metadeconf.base.weight_names import Named, boxes_by_name, by_name, overlay

Specs = Mapping[str, PartitionSpec]


def mesh_of(learner: Learner, *trees: Any) -> AbstractMesh | None:
    """Returns the caller's mesh: the one that is set, or else one on which an array lies.

    There is none inside a `shard_map`, nor where the learner's `devices` alone place the work.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(trees)[::-1])
        usable = (own for own in meshes if own.explicit_axes or not (own.empty or learner.devices))
        mesh = next(usable, mesh)
    return None if mesh.empty or mesh.manual_axes else mesh


def task_shards(learner: Learner, episodes: Episodes) -> int:
    """Counts the equal blocks in which a batch's tasks may lie on the caller's mesh.

    An automatic axis does not tell a traced function what it divides, so each of those counts.
    """
    if learner.devices or (mesh := mesh_of(learner, episodes)) is None:
        return 1
    kind = jax.typeof(jax.tree.leaves(episodes.support.x)[0])
    axes = [*jax.tree.leaves(tuple(kind.sharding.spec)[:1]), *mesh.auto_axes]
    return math.gcd(kind.shape[0], math.prod(mesh.shape[axis] for axis in axes))


def automatic_axes(mesh: AbstractMesh | None = None) -> AbstractContextManager[Any]:
    """Makes the explicit axes of a mesh automatic, by default of the one that is set."""
    mesh = mesh or jax.sharding.get_abstract_mesh()
    kinds = dict.fromkeys(mesh.explicit_axes, AxisType.Auto)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(kinds) if kinds else mesh)


def on_mesh(
    learner: Learner, function: Callable[..., Any], *arguments: Any, specs: Specs | None = None
) -> Any:
    """Returns `function(*arguments)`, run on the caller's mesh if there is one. Call it in `jit`.

    A `State` or `Adapted` among the results is sharded as the first argument is, or by the `specs`
    of its arrays' names. Every device holds all other results.
    """
    if (mesh := mesh_of(learner, arguments)) is None:
        return function(*arguments)
    if specs is None:
        given = _arrays_of(arguments[0]).items()
        specs = {name: jax.typeof(leaf).sharding.spec for name, leaf in given}
        follows_first = bool(mesh.auto_axes)
    else:
        follows_first = False
    with automatic_axes(mesh):
        if mesh.explicit_axes:
            arguments = jax.sharding.reshard(arguments, PartitionSpec())
        sources = _arrays_of(arguments[0]) if follows_first else {}

        def constrained(name: str, leaf: jax.Array) -> jax.Array:
            if name in sources and sources[name].shape == leaf.shape:
                return shard_alike(leaf, sources[name])[0]
            return jax.lax.with_sharding_constraint(leaf, _spec_for(leaf, specs.get(name), mesh))

        results = _mapped(constrained, function(*arguments))
    if not mesh.explicit_axes:
        return results

    def typed(name: str, leaf: jax.Array) -> jax.Array:
        return jax.sharding.reshard(leaf, _spec_for(leaf, specs.get(name), mesh, explicit=True))

    with jax.sharding.use_abstract_mesh(mesh):
        return _mapped(typed, results)


def first_specs(state: State, own_arrays: Named) -> dict[str, PartitionSpec]:
    """Returns how a new state's arrays are to be sharded, by their names.

    A weight follows the model's own array, or else Flax's annotation. Whatever is named and shaped
    as a weight is, such as Adam's moments, follows that weight.
    """
    trees = {"params": state.params, "constants": state.constants}
    specs = {f"{name}/value": _annotation(box) for name, box in boxes_by_name(trees).items()}
    for name, array in own_arrays.items():
        if any(spec := getattr(getattr(array, "sharding", None), "spec", ())):
            specs[name] = PartitionSpec(*spec)
    arrays, specs = by_name(state), {name: spec for name, spec in specs.items() if any(spec)}
    ends = {name.removeprefix("params/weights"): name for name in specs if name in arrays}
    return specs | {
        name: specs[source]
        for name, array in arrays.items()
        for end, source in ends.items()
        if name.endswith(end) and array.shape == arrays[source].shape
    }


def shardings_on(mesh: Any, state: State, specs: Specs) -> Named:
    """Returns a sharding for each of a state's arrays, by name, as far as the mesh allows it."""
    return {
        name: NamedSharding(mesh, _spec_for(leaf, specs.get(name), mesh))
        for name, leaf in by_name(state).items()
    }


def _spec_for(leaf: Any, spec: Any, mesh: Any, explicit: bool = False) -> PartitionSpec:
    """Keeps those entries of a spec that the mesh has, and that divide the array evenly."""
    known = set(mesh.explicit_axes if explicit else mesh.axis_names)

    def fitting(size: int, entry: Any) -> Any:
        axes = jax.tree.leaves(entry)
        fits = set(axes) <= known and size % math.prod(mesh.shape[axis] for axis in axes) == 0
        return entry if fits else None

    return PartitionSpec(*map(fitting, leaf.shape, spec or ()))


def _arrays_of(tree: Any) -> Named:
    return by_name(tree) if isinstance(tree, State | Adapted) else {}


def _mapped(place: Callable[[str, jax.Array], jax.Array], results: Any) -> Any:
    def each(result: Any) -> Any:
        if not isinstance(result, State | Adapted):
            return place("", result)
        named = by_name(result).items()
        return overlay(result, {name: place(_source_of(name), leaf) for name, leaf in named})

    return jax.tree.map(each, results, is_leaf=lambda node: isinstance(node, State | Adapted))


def _source_of(name: str) -> str:
    """Returns the name of the state's array that a fast weight comes from, or the name itself."""
    return f"params/weights/{name.removeprefix('fast/')}" if name.startswith("fast/") else name


def _annotation(box: Any) -> PartitionSpec:
    if isinstance(box, nn.LogicallyPartitioned):
        return nn.logical_to_mesh_axes(box.names, box.rules) or PartitionSpec()
    if isinstance(box, nn.Partitioned):
        return box.get_partition_spec()
    return nnx.get_partition_spec(box).get_value() or PartitionSpec()
