"""Checks that a learner, a state and the data given with them fit each other."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf._engine.first_state import abstract_state
from metadeconf._engine.input_checks import (
    BATCH_AXES,
    as_inputs,
    check_shape,
    checked_rows,
    paired,
    require_episodes,
    spelled,
)
from metadeconf.base.episodes import Episodes, Rows, holds_pixels
from metadeconf.base.errors import ShapeError, require
from metadeconf.base.learner import Learner
from metadeconf.base.signature import Outline, Signature
from metadeconf.base.state import Adapted, State


def checked_signature(learner: Learner, state: Any, kind: type[State | Adapted]) -> Signature:
    """Checks that `state` is of this `kind` and fits the learner, and returns its signature."""
    source = "md.init or md.meta_step" if kind is State else "md.adapt(learner, state, support)"
    require(
        isinstance(state, kind), f"Expected the result of {source}, not a {type(state).__name__}."
    )
    require(
        _expected_outline(learner, state.signature) == _outline(state.params),
        "The state was built for another learner; pass the one that md.init was given.",
    )
    return state.signature


def episodes_for_state(learner: Learner, state: State, episodes: Episodes) -> Episodes:
    """Returns the episodes as arrays, after checking that they fit the state and the learner."""
    return checked_episodes(learner, episodes, checked_signature(learner, state, State))


def checked_episodes(learner: Learner, episodes: Episodes, signature: Signature | None) -> Episodes:
    """Checks episodes against `signature`, and returns them as arrays.

    Without a signature, as in `init`, the support rows are checked against the query rows.
    """
    require_episodes(episodes)
    support = rows_for_signature(learner, episodes.support, signature, "support", BATCH_AXES)
    query = rows_for_signature(learner, episodes.query, signature, "query", BATCH_AXES)
    if signature is None:
        support = rows_for_signature(
            learner, support, Signature.of(learner.objective, query), "support", BATCH_AXES
        )
    return paired(support, query)


def rows_for_signature(
    learner: Learner, rows: Rows, signature: Signature | None, name: str, axes: Sequence[str]
) -> Rows:
    """Checks rows, also against a state's signature if there is one, and returns them as arrays.

    `name` is "support", "query", or "" for inputs that need no labels. `axes` names the leading
    axes, such as ("tasks", "rows").
    """
    x = as_inputs(rows, name, axes, signature and signature.inputs.structure)
    if signature:
        _check_inputs(learner, x, signature, f"{name}.x" if name else "x", axes)
    if rows.y is None and name:
        objective = learner.objective_for(name)
        require(objective.calls_model, f"{name}.y is None, which only md.model_objective allows.")
    rows = checked_rows(learner.objective, rows._replace(x=x), name, axes, learner.head.groups)
    if signature and rows.y is not None and not learner.objective.takes_any_labels:
        targets = () if learner.objective.ways else (signature.outputs,)
        shape = (
            *jax.tree.leaves(x)[0].shape[: len(axes)],
            *[None] * signature.label_axes,
            *targets,
        )
        if rows.y.shape != shape:
            sizes = spelled(*("any" if size is None else size for size in shape))
            check_shape(f"{name}.y", rows.y, shape, f"{sizes}, as the state was built for")
    return rows


def _check_inputs(
    learner: Learner, x: Any, signature: Signature, name: str, axes: Sequence[str]
) -> None:
    """Refuses inputs whose structure, row shape or uint8 type does not suit the state."""
    expected, (leaves, structure) = signature.inputs, jax.tree.flatten(x)
    shapes = tuple(leaf.shape[len(axes) :] for leaf in leaves)
    if (structure, shapes) != expected[:2]:
        given = Outline.of(x, len(axes))
        same_ranks = structure == expected.structure and [*map(len, shapes)] == [
            *map(len, expected.shapes)
        ]
        if not (same_ranks and _model_allows(learner, signature, given)):
            found = jax.tree.map(lambda leaf: spelled(*leaf.shape), x)
            needed = expected.structure.unflatten(spelled(*axes, *row) for row in expected.shapes)
            raise ShapeError(
                f"{name} has shape {found}; expected {needed}, to match the rows that the state "
                "was built for."
            )
    for leaf, dtype in zip(leaves, expected.dtypes, strict=True):
        if leaf.dtype == np.uint8 and not holds_pixels(leaf, len(axes)):
            require(
                not jnp.issubdtype(dtype, jnp.floating),
                f"{name} is uint8, but the state was built for floats; scale it as in training. "
                "Only images of [height, width, channels] are scaled for you.",
            )


@functools.lru_cache(maxsize=256)
def _model_allows(learner: Learner, signature: Signature, inputs: Outline) -> bool:
    """Tells whether the same parameters serve inputs of another shape, such as longer sequences."""
    try:
        other = abstract_state(learner, signature._replace(inputs=inputs))
    except Exception:  # A model may refuse a shape with any error.
        return False
    return _outline(other.params) == _expected_outline(learner, signature)


@functools.lru_cache(maxsize=64)
def _expected_outline(learner: Learner, signature: Signature) -> tuple[Any, ...]:
    """Returns the structure and shapes of the parameters that `init` builds for such data."""
    return _outline(abstract_state(learner, signature).params)


def _outline(params: Any) -> tuple[Any, ...]:
    """Returns a pytree's structure and its leaves' shapes, for comparing."""
    leaves, structure = jax.tree.flatten(params)
    return structure, [np.shape(leaf) for leaf in leaves]
