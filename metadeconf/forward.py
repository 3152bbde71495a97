"""One run of the network over one task's rows, with every part's hooks in place."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.episodes import Rows, masked_mean
from metadeconf.errors import require
from metadeconf.head import apply_head, label_scores
from metadeconf.model import FEATURES, INPUT, Moments, Taps
from metadeconf.parts import Pass
from metadeconf.settings import Learner
from metadeconf.state import Adapted


class Output(NamedTuple):
    features: jax.Array
    grid: jax.Array
    moments: tuple[Moments, ...]


def masked_moments(values: jax.Array, axes: tuple[int, ...], mask: jax.Array) -> Moments:
    """The mean and variance over `axes`, of the real rows only."""
    require(
        0 in axes and len(values) == len(mask),
        f"A batch norm layer got shape {list(values.shape)} for {len(mask)} rows; keep rows on "
        "axis 0 and features on another, so that padding can be left out.",
    )

    def mean(array: jax.Array) -> jax.Array:
        return masked_mean(array.mean(axes[1:], keepdims=True), mask)

    centre = mean(values)
    # A single value has no spread, and dividing other rows by none would blow them up.
    several = mask.sum() * math.prod(values.shape[axis] for axis in axes[1:]) > 1
    return centre, jnp.where(several, mean(jnp.square(values - centre)), 1)


def extract_features(
    run_model: Callable[[jax.Array], jax.Array], x: jax.Array, taps: Taps
) -> jax.Array:
    """Runs a model between the two sites that every model has."""
    features = run_model(taps.site(INPUT, x))
    require(
        isinstance(features, jax.Array) and features.shape[:1] == x.shape[:1],
        f"The model returned {jax.tree.map(jnp.shape, features)} for {len(x)} rows; it must "
        "return one array of shape [rows, features].",
    )
    return taps.site(FEATURES, features.reshape(len(x), math.prod(features.shape[1:])))


def forward(
    learner: Learner, adapted: Adapted, x: jax.Array, mask: jax.Array, context: Pass
) -> Output:
    visited: list[str] = []
    used: list[Moments] = []

    def site(name: str, values: jax.Array) -> jax.Array:
        visited.append(name)
        here = context.fold_in(len(visited))
        for index, (part, own) in enumerate(zip(learner.parts, adapted.own, strict=True)):
            values = part.at_site(own, name, values, here.fold_in(index))
        return values

    def moments(values: jax.Array, axes: tuple[int, ...]) -> Moments:
        stored = adapted.moments
        used.append(masked_moments(values, axes, mask) if stored is None else stored[len(used)])
        return used[-1]

    taps = Taps(site, moments, context.fold_in(0).key, context.training)
    weights = learner.backbone.merge(adapted.own[0], adapted.params["weights"], adapted.fast)
    features = extract_features(
        lambda rows: learner.model.apply(weights["model"], adapted.constants, rows, taps), x, taps
    )
    return Output(features, apply_head(weights["head"], features), tuple(used))


def score_rows(
    learner: Learner, adapted: Adapted, rows: Rows, context: Pass
) -> tuple[jax.Array, jax.Array]:
    """The mean loss, with the regularizers' terms, and the mean metric."""
    grid = forward(learner, adapted, rows.x, rows.mask, context.fold_in(0)).grid
    scores = label_scores(grid)
    loss = learner.objective.loss(scores, rows.y)
    for index, part in enumerate(learner.regularizers, start=1):
        loss += part.row_loss(adapted.own[index], grid, rows, context.fold_in(index))
    metric = learner.objective.metric(scores, rows.y)
    return masked_mean(loss, rows.mask), masked_mean(metric, rows.mask)
