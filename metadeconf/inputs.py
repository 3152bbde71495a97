"""Checks what callers pass in, and turns it into the rows that the loops work on."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.episodes import (
    Episodes,
    Rows,
    fill_padding,
    holds_pixels,
    network_inputs,
    real_rows,
)
from metadeconf.errors import ShapeError, require
from metadeconf.objectives import one_hot
from metadeconf.settings import Learner
from metadeconf.state import Signature


def checked_episodes(learner: Learner, episodes: Episodes, signature: Signature | None) -> Episodes:
    """Returns `episodes` as arrays that fit `signature`, or without one, each other."""
    require(
        isinstance(episodes, Episodes),
        f"Expected md.Episodes(support, query), not {type(episodes).__name__}.",
    )
    axes = ("tasks", "rows")
    support = checked_rows(learner, episodes.support, signature, "support", axes)
    signature = signature or signature_of(learner, support)
    query = checked_rows(learner, episodes.query, signature, "query", axes)
    tasks = len(support.x)
    _check_shape("query.x", query.x, (tasks, None, ...), f"as many tasks as support.x, {tasks}")
    require(tasks, "The episodes hold no tasks; give at least one.")
    return Episodes(support, query)


def checked_rows(
    learner: Learner, rows: Rows, signature: Signature | None, name: str, axes: Sequence[str]
) -> Rows:
    require(isinstance(rows, Rows), f"{name} must be md.Rows(x, y), not {type(rows).__name__}.")
    x, mask = checked_inputs(rows.x, rows.mask, signature, f"{name}.", axes)
    y, bins = _as_array(f"{name}.y", rows.y), rows.bins
    leading, names = x.shape[: len(axes)], ", ".join(axes)
    per_row = f"[{names}] = {list(leading)}"
    if learner.objective.ways is None:
        targets = signature.outputs if signature else None
        advice = f"[{names}, targets] = {_spelled(*leading, targets or 'targets')}"
        if y.shape == leading:
            advice += "; for one target, pass y[..., None]"
        _check_shape(f"{name}.y", y, (*leading, targets), advice)
    else:
        _check_shape(f"{name}.y", y, leading, f"{per_row}, with one class label per row")
        _check_labels(f"{name}.y", y, mask, learner.objective.ways)
    if bins is not None:
        bins = _as_array(f"{name}.bins", bins)
        _check_shape(f"{name}.bins", bins, leading, per_row)
        if learner.head.groups > 1:
            _check_labels(f"{name}.bins", bins, mask, learner.head.groups)
    return Rows(x, y, mask, bins)


def checked_inputs(
    x: Any, mask: Any, signature: Signature | None, prefix: str, axes: Sequence[str]
) -> tuple[Any, Any]:
    x, names = _as_array(f"{prefix}x", x), ", ".join(axes)
    row: tuple[Any, ...] = (None, ...)
    advice = f"[{names}, features, ...]; for one feature, pass x[..., None]"
    if signature:
        row = signature.row_shape
        advice = f"{_spelled(*axes, *row)}, to match the rows that the state was built for"
    _check_shape(f"{prefix}x", x, (*[None] * len(axes), *row), advice)
    if signature and x.dtype == np.uint8 and not holds_pixels(x, len(axes)):
        require(
            not jnp.issubdtype(signature.dtype, jnp.floating),
            f"{prefix}x is uint8, but the state was built for floats; scale it as in training. "
            "Only images of [height, width, channels] are scaled for you.",
        )
    if mask is not None:
        mask, leading = _as_array(f"{prefix}mask", mask), x.shape[: len(axes)]
        _check_shape(f"{prefix}mask", mask, leading, f"[{names}] = {list(leading)}")
    return x, mask


def checked_key(key: Any) -> Any:
    dtype = getattr(key, "dtype", object)
    require(
        dtype == np.uint32 or jnp.issubdtype(dtype, jax.dtypes.prng_key),
        f"key is a {type(key).__name__}, not a PRNG key; make one with jax.random.key(seed).",
    )
    return _unmixed(key)


def signature_of(learner: Learner, batched: Rows) -> Signature:
    pixels = holds_pixels(batched.x, row_axes=2)
    dtype = jax.dtypes.canonicalize_dtype(np.float32 if pixels else batched.x.dtype)
    outputs = learner.objective.ways or batched.y.shape[-1]
    return Signature(tuple(batched.x.shape[2:]), dtype.name, outputs)


def encode_rows(learner: Learner, rows: Rows) -> Rows:
    """One task's rows with harmless padding, a mask, dense targets and one-hot bins."""
    mask = real_rows(rows.x, rows.mask)
    bins = None
    if rows.bins is not None and learner.head.groups > 1:
        bins = one_hot(fill_padding(rows.bins, mask), learner.head.groups)
    targets = learner.objective.encode(fill_padding(rows.y, mask))
    return Rows(network_inputs(rows.x, mask), targets, mask, bins)


def encode_episodes(learner: Learner, episodes: Episodes) -> Episodes:
    encode = jax.vmap(lambda rows: encode_rows(learner, rows))
    return Episodes(encode(episodes.support), encode(episodes.query))


def _as_array(name: str, value: Any) -> Any:
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError:
        raise ShapeError(
            f"{name} is ragged; pad its tasks to one size, and mark the real rows in the mask."
        ) from None
    require(
        jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool,
        f"{name} must hold numbers, not {array.dtype} values; encode text and categories first.",
    )
    return _unmixed(array)


def _spelled(*sizes: object) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def _check_shape(name: str, array: Any, shape: tuple[Any, ...], advice: str) -> None:
    try:
        chex.assert_shape(array, shape)
    except AssertionError:
        raise ShapeError(f"{name} has shape {list(array.shape)}; expected {advice}.") from None


def _check_labels(name: str, labels: Any, mask: Any, count: int) -> None:
    advice = f"give integers from 0 to {count - 1}"
    require(
        jnp.issubdtype(labels.dtype, jnp.integer), f"{name} holds {labels.dtype} values; {advice}."
    )
    if not (_is_readable(labels) and _is_readable(mask)):
        return
    values = np.asarray(labels) if mask is None else np.asarray(labels)[np.asarray(mask, bool)]
    wrong = values[(values < 0) | (values >= count)]
    require(not wrong.size, f"{name} holds {np.unique(wrong)[:3].tolist()}; {advice}.")


def _is_readable(array: Any) -> bool:
    """Traced values are not, nor those that lie partly on other hosts."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def _unmixed(array: Any) -> Any:
    require(
        not (isinstance(array, jax.core.Tracer) and jax.typeof(array).manual_axis_type.varying),
        "Inside shard_map, JAX would add up the inner gradients of all devices' tasks; pass "
        "devices= to md.learner in its place, or give it check_vma=False.",
    )
    return array
