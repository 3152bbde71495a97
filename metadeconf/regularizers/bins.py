"""MAML-Bins (Jiang et al.), which also trains the head to predict each row's bin."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metadeconf.base.contexts import Layout, Output, Pass, TaskContext
from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.errors import InputError, require, require_count, require_number
from metadeconf.base.head import Head, LinearHead, bin_scores
from metadeconf.base.learner import Learner
from metadeconf.base.parts import Need, Regularizer


@dataclasses.dataclass(frozen=True)
class Bins(Regularizer):
    """The regularizer that `bins` builds: a head with a row for each bin, and the bin loss."""

    count: int
    weight: float
    label_range: tuple[float, float] | None
    in_inner_loop: bool

    @property
    def head(self) -> Head:
        return LinearHead(self.count)

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset() if self.in_inner_loop else frozenset({Need.QUERY_LOSS})

    def check(self, learner: Learner) -> None:
        require(
            self.label_range is None or learner.objective.ways is None,
            "Class labels have no intervals; drop label_range and give bin labels in Rows.bins, "
            "for example from md.data.cluster_bins.",
        )

    def init(self, key: jax.Array, layout: Layout) -> None:
        if self.label_range is not None:
            layout.check_dense_labels(self.name)
        self.targets(layout.task.query)  # Missing bin labels fail here, before any training.

    def plan(self, task: Episodes, context: TaskContext) -> tuple[Any, Episodes]:
        """Bins the labels before any part mixes them, so that it mixes the bin labels too."""
        if self.label_range is None:
            return None, task
        return None, Episodes._make(rows._replace(bins=self.targets(rows)) for rows in task)

    def row_loss(self, params: Any, output: Output, rows: Rows, context: Pass) -> jax.Array | float:
        if context.role == "support" and not self.in_inner_loop:
            return 0.0
        logits = bin_scores(output.grid)
        return self.weight * optax.softmax_cross_entropy(logits, self.targets(rows))

    def targets(self, rows: Rows) -> jax.Array:
        """Returns one-hot bin labels: the given ones, or else intervals of `label_range`."""
        if rows.bins is not None:
            return rows.bins
        if self.label_range is None:
            raise InputError(
                "bins has no bin labels; give them in Rows.bins, or for regression pass "
                "label_range=(lowest, highest), the range of all the training labels."
            )
        edges = np.linspace(*self.label_range, self.count + 1)[1:-1]
        interval = (rows.y.mean(-1, keepdims=True) >= edges).sum(-1)
        return jax.nn.one_hot(interval, self.count, dtype=jnp.result_type(rows.y))


def bins(
    count: int,
    weight: float = 1.0,
    label_range: Sequence[float] | None = None,
    *,
    in_inner_loop: bool = False,
) -> Regularizer:
    """Gives the head `count` rows, and adds the loss of predicting each example's bin.

    Args:
        count: M, the number of bins.
        weight: λ, the weight of the bin loss.
        label_range: For regression, the lowest and highest training label. Rows without `bins` get
            theirs from equal intervals of this range, applied to the mean of their targets. Labels
            outside it go to the end bins.
        in_inner_loop: Add the bin loss on the support set too (§3.2), at test time as well. By
            default it is in the outer loop only (Eq. 6).

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.zeros((1, 1, 1)))  # One task: x = 0, y = 0.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)  # It predicts 0.
        >>> part = md.bins(4, label_range=(-1, 1))
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> # The squared error is 0. All four bins are equally likely, which adds log(4).
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)
        1.39

    References:
        Jiang et al., "The Role of Deconfounding in Meta-learning", ICML 2022, Eq. 6.
    """
    require_count("The number of bins", count, least=2)
    require_number("The bins' weight", weight)
    if label_range is None:
        return Bins(count, weight, None, in_inner_loop)
    ends = np.asarray(label_range, float)
    require(
        ends.shape == (2,) and np.isfinite(ends).all() and ends[0] < ends[1],
        f"label_range is {label_range!r}; give (lowest, highest), with lowest below highest.",
    )
    return Bins(count, weight, (float(ends[0]), float(ends[1])), in_inner_loop)
