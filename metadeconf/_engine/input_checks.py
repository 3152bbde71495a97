"""Checks what callers pass in, and turns it into arrays."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.base.episodes import (
    Episodes,
    Rows,
    is_array,
    length,
)
from metadeconf.base.errors import InputError, ShapeError, require
from metadeconf.base.objectives import Objective
from metadeconf.base.weight_names import by_name

BATCH_AXES = ("tasks", "rows")


def require_episodes(episodes: Any) -> None:
    """Raises an `InputError` unless the argument is an `Episodes`."""
    require(
        isinstance(episodes, Episodes),
        f"Expected md.Episodes(support, query), not {type(episodes).__name__}.",
    )


def paired(support: Rows, query: Rows) -> Episodes:
    """Joins checked support and query rows into `Episodes`, if their tasks and classes agree.

    Either half may say which classes a task has, and both then get them.
    """
    tasks = length(support.x)
    if length(query.x) != tasks:
        first = jax.tree.leaves(query.x)[0]
        check_shape("query.x", first, (tasks, ...), f"as many tasks as support.x, {tasks}")
    require(tasks, "The episodes hold no tasks; give at least one.")
    if support.classes is None and query.classes is None:
        return Episodes(support, query)
    classes = query.classes if support.classes is None else support.classes
    if query.classes is not None and _is_readable(classes) and _is_readable(query.classes):
        require(np.array_equal(classes, query.classes), "support.classes and query.classes differ.")
    for name, rows in (("support", support), ("query", query)):
        _check_classes(name, rows, classes)
    return Episodes(support._replace(classes=classes), query._replace(classes=classes))


def as_inputs(rows: Any, name: str, axes: Sequence[str], structure: Any = None) -> Any:
    """Returns the `x` of `rows` as an array or a pytree of them.

    `structure` is the pytree structure to expect, if it is known. It decides how a list is read.
    """
    require(isinstance(rows, Rows), f"{name} must be md.Rows(x, y), not {type(rows).__name__}.")
    x, prefix = rows.x, f"{name}." * bool(name)
    if isinstance(x, list | tuple) and not _is_tree(x, rows.y, len(axes), structure):
        return _as_array(f"{prefix}x", x)
    return _as_arrays(f"{prefix}x", x)


def checked_rows(
    objective: Objective, rows: Rows, name: str, axes: Sequence[str], bin_count: int = 1
) -> Rows:
    """Checks the labels, mask, bins and classes of rows, and returns the rows as arrays.

    Their `x` must come from `as_inputs`. `y` may be None. `axes` names the leading axes.
    """
    prefix, names = f"{name}." * bool(name), ", ".join(axes)
    leading = _leading_shape(f"{prefix}x", rows.x, axes)
    per_row = f"[{names}] = {list(leading)}"
    y, mask, bins, classes = rows.y, rows.mask, rows.bins, rows.classes
    require(rows.weights is None, f"The library sets {prefix}weights; give weights as the mask.")
    if y is not None:
        as_tree = objective.takes_any_labels and not isinstance(y, list)
        y = (_as_arrays if as_tree else _as_array)(f"{prefix}y", y)
        _check_label_shapes(objective, f"{prefix}y", y, leading, names)
    if mask is not None:
        mask = _as_array(f"{prefix}mask", mask)
        extra = mask.shape[len(axes) :]
        if is_array(y):
            extra = y.shape[len(axes) : mask.ndim]
        check_shape(f"{prefix}mask", mask, (*leading, *extra), f"{per_row}, or the labels' shape")
        if mask.dtype != bool and _is_readable(mask):
            valid = np.isfinite(mask).all() and (np.asarray(mask) >= 0).all()
            require(valid, f"{prefix}mask must hold booleans, or finite weights of at least 0.")
    if objective.ways and y is not None:
        _check_labels(f"{prefix}y", y, mask, objective.ways)
    if bins is not None:
        bins = _as_array(f"{prefix}bins", bins)
        extra = y.shape[len(axes) : bins.ndim] if is_array(y) else ()
        check_shape(f"{prefix}bins", bins, (*leading, *extra), per_row)
        if bin_count > 1:
            _check_labels(f"{prefix}bins", bins, mask, bin_count)
    if classes is not None:
        require(objective.ways, f"{prefix}classes is for an objective that has classes.")
        classes, shape = _as_array(f"{prefix}classes", classes), (*leading[:-1], objective.ways)
        check_shape(f"{prefix}classes", classes, shape, f"{list(shape)}, a boolean for each class")
        require(classes.dtype == bool, f"{prefix}classes must be True or False for each class.")
    return Rows(rows.x, y, mask, bins, classes)


def checked_key(key: Any) -> Any:
    """Returns `key`, after checking that it is a typed or raw uint32 PRNG key."""
    dtype = getattr(key, "dtype", object)
    require(
        dtype == np.uint32 or jnp.issubdtype(dtype, jax.dtypes.prng_key),
        f"key is a {type(key).__name__}, not a PRNG key; make one with jax.random.key(seed).",
    )
    return _outside_shard_map(key)


def check_shape(name: str, array: Any, shape: tuple[Any, ...], advice: str) -> None:
    """Raises a `ShapeError` that ends in `advice`, unless the array has this shape.

    As in chex, None matches any size and `...` any number of axes.
    """
    if array.shape == shape:
        return
    try:
        chex.assert_shape(array, shape)
    except AssertionError:
        raise ShapeError(f"{name} has shape {list(array.shape)}; expected {advice}.") from None


def spelled(*sizes: object) -> str:
    """Formats a shape for a message, such as "[tasks, rows, 3]"."""
    return f"[{', '.join(map(str, sizes))}]"


def _is_tree(x: Any, y: Any, row_axes: int, structure: Any) -> bool:
    """Tells whether a list or tuple is a pytree of arrays, and not one array as nested lists.

    Without an expected `structure`, it is a pytree if its leaves are arrays with the same leading
    axes, which are also those of any labels.
    """
    if structure is not None:
        return not jax.tree_util.treedef_is_leaf(structure)
    leaves = jax.tree.leaves(x)
    shapes = {np.shape(leaf)[:row_axes] for leaf in leaves}
    if y is None or len(shapes) > 1 or not all(map(np.ndim, leaves)):
        return len(shapes) == 1 and all(map(np.ndim, leaves))
    return shapes == {np.shape(y if isinstance(y, list) else jax.tree.leaves(y)[0])[:row_axes]}


def _as_arrays(name: str, tree: Any) -> Any:
    """Applies `_as_array` to each leaf of a pytree, which must have at least one."""
    if is_array(tree):
        return _as_array(name, tree)
    require(jax.tree.leaves(tree), f"{name} holds no array.")
    arrays = [_as_array(f"{name}/{path}", leaf) for path, leaf in by_name(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), arrays)


def _as_array(name: str, value: Any) -> Any:
    """Returns `value` as a NumPy or JAX array. Refuses ragged or non-numeric values."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError:
        raise ShapeError(
            f"{name} is ragged; pad its tasks to one size, and mark the real rows in the mask."
        ) from None
    # This runs at every step and formatting a dtype is slow, so the message is built only on error.
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != bool:
        raise InputError(
            f"{name} must hold numbers, not {array.dtype} values; encode text and categories first."
        )
    return _outside_shard_map(array)


def _leading_shape(name: str, x: Any, axes: Sequence[str]) -> tuple[int, ...]:
    """Returns the sizes of the inputs' leading `axes`, which all their arrays must share."""
    names, leading = ", ".join(axes), jax.tree.leaves(x)[0].shape[: len(axes)]
    if is_array(x):
        if x.ndim <= len(axes):
            advice = f"[{names}, features, ...]; for one feature, pass x[..., None]"
            check_shape(name, x, (*[None] * len(axes), None, ...), advice)
        return leading
    shape = leading if len(leading) == len(axes) else (None,) * len(axes)
    for path, leaf in by_name(x).items():
        check_shape(f"{name}/{path}", leaf, (*shape, ...), f"[{names}, ...] in every array")
    return leading


def _check_label_shapes(
    objective: Objective, name: str, y: Any, leading: tuple[int, ...], names: str
) -> None:
    """Checks that labels have the inputs' `leading` axes, and for regression an axis of targets."""
    for leaf in jax.tree.leaves(y):
        if objective.ways or objective.takes_any_labels:
            if leaf.shape != leading:
                check_shape(
                    name, leaf, (*leading, ...), f"[{names}, ...] = {spelled(*leading, '...')}"
                )
        elif leaf.shape[:-1] != leading:
            advice = f"[{names}, targets] = {spelled(*leading, 'targets')}"
            advice += "; for one target, pass y[..., None]" * (leaf.shape == leading)
            check_shape(name, leaf, (*leading, None, ...), advice)


def _check_labels(name: str, labels: Any, mask: Any, count: int) -> None:
    """Checks that class or bin labels are integers, and the unmasked ones from 0 to `count - 1`."""
    advice = f"give integers from 0 to {count - 1}"
    require(
        jnp.issubdtype(labels.dtype, jnp.integer), f"{name} holds {labels.dtype} values; {advice}."
    )
    if _is_readable(labels) and _is_readable(mask):
        values = _real_labels(np.asarray(labels), mask)
        wrong = values[(values < 0) | (values >= count)]
        require(not wrong.size, f"{name} holds {np.unique(wrong)[:3].tolist()}; {advice}.")


def _check_classes(name: str, rows: Rows, classes: Any) -> None:
    """Checks that each unmasked label is among the `classes` of its task."""
    if rows.y is not None and all(map(_is_readable, (rows.y, rows.mask, classes))):
        y = np.clip(rows.y, 0, classes.shape[-1] - 1)
        is_listed = np.take_along_axis(np.asarray(classes), y.reshape(len(y), -1), 1).reshape(
            y.shape
        )
        require(
            _real_labels(is_listed, rows.mask).all(),
            f"{name}.y has a class that its task's classes lack.",
        )


def _real_labels(values: np.ndarray, mask: Any) -> np.ndarray:
    """Returns the values that the mask marks as real."""
    if mask is None:
        return values
    real = np.asarray(mask, bool)
    return values[real.any(tuple(range(values.ndim, real.ndim)))]


def _is_readable(array: Any) -> bool:
    """Tells whether Python can read an array: it is not traced, nor partly on other hosts."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def _outside_shard_map(array: Any) -> Any:
    """Returns `array`, after checking that it does not vary across the devices of a `shard_map`.

    JAX would then add up the inner gradients of different devices' tasks.
    """
    require(
        not (isinstance(array, jax.core.Tracer) and jax.typeof(array).manual_axis_type.varying),
        "Inside shard_map, JAX would add up the inner gradients of all devices' tasks; pass "
        "devices= to md.learner in its place, or give it check_vma=False.",
    )
    return array
