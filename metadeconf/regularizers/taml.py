"""TAML, which keeps the initial weights agnostic of the task."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metadeconf.base.episodes import Rows, label_weights, masked_mean
from metadeconf.base.errors import require, require_choice, require_number
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import label_mean
from metadeconf.base.parts import Need, Regularizer

Mean = Callable[[jax.Array], jax.Array]

# Each measure maps r, the tasks' losses divided by their mean, to 0 if all are equal and else more.
INEQUALITIES: dict[str, Callable[[jax.Array, Mean], jax.Array]] = {
    "theil": lambda r, mean: mean(r * jnp.log(r)),
    "generalized_entropy_0": lambda r, mean: -mean(jnp.log(r)),
    "generalized_entropy_2": lambda r, mean: mean(r**2 - 1) / 2,
    "atkinson": lambda r, mean: 1 - jnp.exp(mean(jnp.log(r))),
    "gini": lambda r, mean: mean(mean(jnp.abs(r[:, None] - r))) / 2,
    "log_variance": lambda r, mean: mean(jnp.square(jnp.log(r) - mean(jnp.log(r)))),
}
MEASURES = ("entropy", "initial_entropy", *INEQUALITIES)
# Keeps the logarithm of a loss of 0 finite. Any negligible value would do.
_LEAST_LOSS = 1e-12


@dataclasses.dataclass(frozen=True)
class Taml(Regularizer):
    """The regularizer that `taml` builds.

    An entropy measure is a penalty on each task, and an inequality measure one on the whole batch.
    """

    weight: float
    measure: str

    needs = frozenset({Need.QUERY_LOSS, Need.INNER_STEPS})

    def check(self, learner: Learner) -> None:
        require(
            self.measure not in INEQUALITIES or not learner.objective_for("support").calls_model,
            "taml compares tasks' losses by their ratios, which a loss that runs the model itself "
            "need not have; leave it out.",
        )
        require(
            learner.objective.ways or self.measure in INEQUALITIES,
            'Regression has no class entropy for taml; use a measure such as "theil".',
        )

    def task_penalty(
        self,
        params: Any,
        support: Rows,
        before: Callable[[], jax.Array],
        after: Callable[[], jax.Array],
    ) -> jax.Array | float:
        def entropy(logits: jax.Array) -> jax.Array:
            per_row = optax.softmax_cross_entropy(logits, jax.nn.softmax(logits))
            return label_mean(per_row, label_weights(support))

        if self.measure in INEQUALITIES:
            return 0.0
        adapted = entropy(after()) if self.measure == "entropy" else 0.0
        return self.weight * (adapted - entropy(before()))

    def batch_penalty(
        self, params: Any, initial_losses: Callable[[], tuple[jax.Array, jax.Array]]
    ) -> jax.Array | float:
        if self.measure not in INEQUALITIES:
            return 0.0
        return self.weight * inequality(self.measure, *initial_losses())


def inequality(measure: str, losses: jax.Array, real: jax.Array) -> jax.Array:
    """Measures how unequal the tasks' losses are. `real` marks the tasks that are not padding."""
    losses = losses + _LEAST_LOSS
    scale = jnp.where(real.any(), masked_mean(losses, real), 1)
    ratios = jnp.where(real, losses / scale, 1)
    return INEQUALITIES[measure](ratios, lambda values: masked_mean(values, real))


def taml(weight: float = 0.1, *, measure: str = "theil") -> Regularizer:
    """Keeps the initial weights from favouring some tasks, as judged on their support sets.

    Jiang et al. give no settings for it, so the defaults are ours.

    Args:
        weight: λ, the weight of the measure.
        measure: For classes, "entropy" is that of the predictions after adaptation less that before
            it, and "initial_entropy" is minus that before it. The others measure how unequal a
            batch's losses are before adaptation: "theil", "generalized_entropy_0",
            "generalized_entropy_2", "atkinson", "gini" and "log_variance". They need at least two
            tasks in a batch, since they are 0 for one.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((2, 1, 1)), np.array([[[1.0]], [[3.0]]]))  # Two tasks.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=1, learning_rate=0.5)
        >>> part = md.taml(1.0, measure="gini")
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> # One step fits each task exactly. Before it, the losses are 1 and 9, whose Gini
        >>> # coefficient is (9 - 1) / (2 × (1 + 9)).
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)
        0.4

    References:
        Jamal and Qi, "Task agnostic meta-learning for few-shot learning", CVPR 2019.
    """
    require_number("TAML's weight", weight)
    require_choice("TAML measure", measure, MEASURES)
    return Taml(weight, measure)
