"""Runs the library's programs on a mesh of the caller's, in the shardings that they are given.

Inside a program all of the mesh's axes are automatic, so that no method needs annotations. The
compiler then keeps tasks and weights where they lie, and the results get the caller's types back.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from metadeconf._engine.speed.compiling import is_eager
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import InputError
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
    """Counts the equal blocks in which a batch's tasks lie on the caller's mesh.

    A traced array does not tell what an automatic axis divides, so then each of those counts.
    """
    inputs = jax.tree.leaves(episodes.support.x)[0]
    if learner.devices:
        return 1
    if not isinstance(inputs, jax.core.Tracer):
        is_placed = isinstance(getattr(inputs, "sharding", None), NamedSharding)
        return len(inputs) // inputs.sharding.shard_shape(inputs.shape)[0] if is_placed else 1
    if (mesh := mesh_of(learner, inputs)) is None:
        return 1
    axes = (*_task_axes(episodes), *mesh.auto_axes)
    return math.gcd(len(inputs), math.prod(mesh.shape[axis] for axis in axes))


def with_automatic_axes(
    trace: Callable[[], Any], mesh: AbstractMesh | None = None, task_axes: Collection[str] = ()
) -> Any:
    """Calls `trace` with all axes of a mesh automatic, by default of the mesh that is set.

    JAX then refuses a model that names an axis in an `out_sharding`. Such a model is written for
    explicit axes, so it gets them, except for those that divide the tasks.
    """
    mesh = mesh or jax.sharding.get_abstract_mesh()

    def with_automatic(axes: Collection[str]) -> Any:
        kinds = dict.fromkeys(axes, AxisType.Auto)
        with jax.sharding.use_abstract_mesh(mesh.update_axis_types(kinds) if kinds else mesh):
            return trace()

    try:
        return with_automatic(mesh.explicit_axes)
    except ValueError as error:
        if isinstance(error, InputError) or set(mesh.explicit_axes) <= set(task_axes):
            raise
    return with_automatic(task_axes)


def on_mesh(
    learner: Learner, function: Callable[..., Any], *arguments: Any, specs: Specs | None = None
) -> Any:
    """Returns `function(*arguments)`, run on the caller's mesh if there is one. Call it in `jit`.

    A `State` or `Adapted` among the results is sharded as the first argument is, or by the `specs`
    of its arrays' names. Every device holds all other results.
    """
    if (mesh := mesh_of(learner, arguments)) is None:
        return function(*arguments)
    given = {name: _typed_spec(leaf) for name, leaf in _arrays_of(arguments[0]).items()}
    wanted = given if specs is None else specs

    def run() -> Any:
        inside = arguments
        if mesh.explicit_axes:
            inside = jax.tree.map(lambda leaf: _typed(leaf, _typed_spec(leaf)), arguments)
        # Only the compiler knows how an array is divided along the caller's automatic axes.
        sources = _arrays_of(inside[0]) if mesh.auto_axes else {}

        def constrained(name: str, leaf: jax.Array) -> jax.Array:
            if name in sources and sources[name].shape == leaf.shape:
                return _sharded_like(leaf, sources[name])
            if mesh.auto_axes and not mesh.explicit_axes:
                return jax.lax.with_sharding_constraint(leaf, _fitted(leaf, wanted.get(name), mesh))
            return leaf

        return _mapped(constrained, function(*inside))

    tasks = [
        axis for given in arguments if isinstance(given, Episodes) for axis in _task_axes(given)
    ]
    results = with_automatic_axes(run, mesh, tasks)
    if not mesh.explicit_axes:
        return results
    with jax.sharding.use_abstract_mesh(mesh):
        return _mapped(lambda name, leaf: _typed(leaf, wanted.get(name)), results)


def _sharded_like(array: jax.Array, source: jax.Array) -> jax.Array:
    """Asks the compiler to shard an array as it does the `source`."""
    with contextlib.suppress(ModuleNotFoundError):
        from jax.experimental.shard_alike import shard_alike

        return shard_alike(array, source)[0]
    # jax 0.12 lacks that. An elementwise operation keeps the source's divisions, but may add more.
    always = jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.select(always, array, source.astype(array.dtype))


def device_mesh(*trees: Any) -> Mesh | None:
    """Returns the mesh that is set, or else one on which an array lies. Call it outside `jit`."""
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(trees)[::-1])
    meshes = (jax.sharding.get_mesh(), *(getattr(own, "mesh", None) for own in shardings))
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty), None)


def mesh_context(learner: Learner, *trees: Any) -> AbstractContextManager[Any]:
    """Sets the caller's mesh, so that JAX knows it even in a call that reads no array on it."""
    if not is_eager() or mesh_of(learner, trees) is None:
        return contextlib.nullcontext()
    return jax.set_mesh(device_mesh(trees))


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


def shardings_on(mesh: Any, state: State | Named, specs: Specs) -> Named:
    """Returns a sharding for each of a state's arrays, by name, as far as the mesh allows it."""
    return {
        name: NamedSharding(mesh, _fitted(leaf, specs.get(name), mesh))
        for name, leaf in by_name(state).items()
    }


def _task_axes(episodes: Episodes) -> list[str]:
    """Returns the explicit axes that divide the tasks."""
    return jax.tree.leaves(tuple(_typed_spec(jax.tree.leaves(episodes.support.x)[0]))[:1])


def _typed_spec(leaf: Any) -> PartitionSpec:
    return jax.typeof(leaf).sharding.spec


def _typed(leaf: Any, spec: Any) -> jax.Array:
    """Gives an array the type that a spec has on the mesh that is set."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.reshard(leaf, _fitted(leaf, spec, mesh, mesh.explicit_axes))


def _fitted(leaf: Any, spec: Any, mesh: Any, among: Collection[str] | None = None) -> PartitionSpec:
    """Keeps those entries of a spec that the mesh has, and that divide the array evenly."""
    known = set(mesh.axis_names if among is None else among)

    def fitting(size: int, entry: Any) -> Any:
        axes = jax.tree.leaves(entry)
        fits = set(axes) <= known and size % math.prod(mesh.shape[axis] for axis in axes) == 0
        return entry if fits else None

    return PartitionSpec(*map(fitting, jax.typeof(leaf).shape, spec or ()))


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
