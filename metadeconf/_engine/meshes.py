"""Runs the library's programs on the caller's device mesh, and keeps the arguments' shardings.

A mesh's axis is *explicit* if shardings along it are part of an array's type, and *automatic* if
the compiler chooses them. Inside a program all axes are made automatic, so that no method needs
annotations. The compiler then keeps tasks and weights where they lie, and the results get the
caller's explicit shardings back.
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
        usable = (
            candidate
            for candidate in meshes
            if candidate.explicit_axes or not (candidate.empty or learner.devices)
        )
        mesh = next(usable, mesh)
    return None if mesh.empty or mesh.manual_axes else mesh


def task_shards(learner: Learner, episodes: Episodes) -> int:
    """Counts the equal blocks into which the caller's mesh divides a batch's tasks.

    A traced array does not show how it is divided along automatic axes, so under a trace all of
    those are assumed to divide the tasks.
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
    given_specs = {name: _explicit_spec(leaf) for name, leaf in _arrays_of(arguments[0]).items()}
    wanted = given_specs if specs is None else specs

    def run() -> Any:
        inside = arguments
        if mesh.explicit_axes:
            inside = jax.tree.map(
                lambda leaf: _with_explicit_spec(leaf, _explicit_spec(leaf)), arguments
            )
        # Only the compiler knows how an array is divided along the caller's automatic axes.
        sources = _arrays_of(inside[0]) if mesh.auto_axes else {}

        def constrained(name: str, leaf: jax.Array) -> jax.Array:
            if name in sources and sources[name].shape == leaf.shape:
                return _sharded_like(leaf, sources[name])
            if mesh.auto_axes and not mesh.explicit_axes:
                return jax.lax.with_sharding_constraint(
                    leaf, _fitting_spec(leaf, wanted.get(name), mesh)
                )
            return leaf

        return _map_results(constrained, function(*inside))

    task_axes = [
        axis for tree in arguments if isinstance(tree, Episodes) for axis in _task_axes(tree)
    ]
    results = with_automatic_axes(run, mesh, task_axes)
    if not mesh.explicit_axes:
        return results
    with jax.sharding.use_abstract_mesh(mesh):
        return _map_results(lambda name, leaf: _with_explicit_spec(leaf, wanted.get(name)), results)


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
    meshes = (jax.sharding.get_mesh(), *(getattr(sharding, "mesh", None) for sharding in shardings))
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty), None)


def mesh_context(learner: Learner, *trees: Any) -> AbstractContextManager[Any]:
    """Sets the caller's mesh, so that JAX knows it even in a call that reads no array on it."""
    if not is_eager() or mesh_of(learner, trees) is None:
        return contextlib.nullcontext()
    return jax.set_mesh(device_mesh(trees))


def first_specs(state: State, model_arrays: Named) -> dict[str, PartitionSpec]:
    """Returns the partition spec of each of a new state's sharded arrays, by name.

    A weight is sharded as the model's existing array is, or else by its Flax annotation. An array
    with a weight's shape whose name ends in that weight's, such as a moment of Adam, follows the
    weight.
    """
    trees = {"params": state.params, "constants": state.constants}
    specs = {f"{name}/value": _annotated_spec(box) for name, box in boxes_by_name(trees).items()}
    for name, array in model_arrays.items():
        if any(spec := getattr(getattr(array, "sharding", None), "spec", ())):
            specs[name] = PartitionSpec(*spec)
    arrays, specs = by_name(state), {name: spec for name, spec in specs.items() if any(spec)}
    suffixes = {name.removeprefix("params/weights"): name for name in specs if name in arrays}
    return specs | {
        name: specs[source]
        for name, array in arrays.items()
        for suffix, source in suffixes.items()
        if name.endswith(suffix) and array.shape == arrays[source].shape
    }


def shardings_on(mesh: Any, state: State | Named, specs: Specs) -> Named:
    """Returns a sharding for each of a state's arrays, by name, as far as the mesh allows it."""
    return {
        name: NamedSharding(mesh, _fitting_spec(leaf, specs.get(name), mesh))
        for name, leaf in by_name(state).items()
    }


def _task_axes(episodes: Episodes) -> list[str]:
    """Returns the explicit axes that divide the tasks."""
    return jax.tree.leaves(tuple(_explicit_spec(jax.tree.leaves(episodes.support.x)[0]))[:1])


def _explicit_spec(leaf: Any) -> PartitionSpec:
    """Returns the partition spec in an array's type, which names explicit axes only."""
    return jax.typeof(leaf).sharding.spec


def _with_explicit_spec(leaf: Any, spec: Any) -> jax.Array:
    """Reshards an array by `spec`, along the explicit axes of the mesh that is set."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.reshard(leaf, _fitting_spec(leaf, spec, mesh, mesh.explicit_axes))


def _fitting_spec(
    leaf: Any, spec: Any, mesh: Any, among: Collection[str] | None = None
) -> PartitionSpec:
    """Returns `spec` without the entries that the mesh lacks, or that divide the array unevenly.

    With `among`, only those axes of the mesh count.
    """
    known = set(mesh.axis_names if among is None else among)

    def fitting(size: int, entry: Any) -> Any:
        axes = jax.tree.leaves(entry)
        fits = set(axes) <= known and size % math.prod(mesh.shape[axis] for axis in axes) == 0
        return entry if fits else None

    return PartitionSpec(*map(fitting, jax.typeof(leaf).shape, spec or ()))


def _arrays_of(tree: Any) -> Named:
    """Returns the arrays of a `State` or `Adapted` by name, and none for anything else."""
    return by_name(tree) if isinstance(tree, State | Adapted) else {}


def _map_results(place: Callable[[str, jax.Array], jax.Array], results: Any) -> Any:
    """Applies `place(name, array)` to each array among a program's results.

    Inside a `State` or `Adapted`, the name is that of the state's array to follow. Elsewhere it is
    "".
    """

    def place_result(result: Any) -> Any:
        if not isinstance(result, State | Adapted):
            return place("", result)
        named = by_name(result).items()
        return overlay(result, {name: place(_source_of(name), leaf) for name, leaf in named})

    return jax.tree.map(
        place_result, results, is_leaf=lambda node: isinstance(node, State | Adapted)
    )


def _source_of(name: str) -> str:
    """Returns the name of the state's array that a fast weight comes from, or the name itself."""
    return f"params/weights/{name.removeprefix('fast/')}" if name.startswith("fast/") else name


def _annotated_spec(box: Any) -> PartitionSpec:
    """Returns the partition spec with which a Linen or NNX weight is annotated."""
    if isinstance(box, nn.LogicallyPartitioned):
        return nn.logical_to_mesh_axes(box.names, box.rules) or PartitionSpec()
    if isinstance(box, nn.Partitioned):
        return box.get_partition_spec()
    return nnx.get_partition_spec(box).get_value() or PartitionSpec()
