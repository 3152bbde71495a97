"""Scores many classes from integer labels, since one-hot labels are as large as the logits."""

import jax
import jax.numpy as jnp
import optax

from metadeconf.base.episodes import Rows, label_weights
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import Classification, Score, check_scores, label_mean
from metadeconf.base.parts import Need, overrides

# The fewest classes for this path, a round number. With fewer, one-hot labels cost next to nothing.
_MANY_WAYS = 1000
# These hooks get the labels, and expect them one-hot.
_HOOKS = ("row_loss", "rewrite_batch", "rewrite_task", "plan", "task_penalty")


def keeps_class_numbers(learner: Learner) -> bool:
    """Tells whether there are many classes, and nothing but the cross-entropy reads the labels."""
    return (
        type(learner.objective) is Classification
        and learner.objective.ways >= _MANY_WAYS
        and learner.inner.objective is None
        and Need.INNER_STEPS not in learner.backbone.lacks
        and not any(overrides(part, *_HOOKS) for part in learner.parts)
    )


def score_by_numbers(ways: int, scores: jax.Array, rows: Rows) -> Score:
    """Returns what `Classification.score` gives for the same labels as one-hot rows."""
    check_scores(scores, (*rows.y.shape, ways))
    is_valid = (rows.y >= 0) & (rows.y < ways)
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, rows.y)
    correct = jnp.where(
        is_valid & jnp.isfinite(scores).all(-1), scores.argmax(-1) == rows.y, jnp.nan
    )
    return Score(jnp.where(is_valid, losses, jnp.nan), label_mean(correct, label_weights(rows)))
