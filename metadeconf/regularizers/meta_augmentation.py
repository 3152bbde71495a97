"""Meta-Augmentation, which alters the labels of each training task."""

import dataclasses

import jax

from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import require, require_number
from metadeconf.base.learner import Learner
from metadeconf.base.parts import Regularizer


@dataclasses.dataclass(frozen=True)
class LabelShift(Regularizer):
    """The regularizer that `label_shift` builds."""

    limit: float
    period: float | None

    def check(self, learner: Learner) -> None:
        require(
            not learner.objective.ways, "Class labels cannot be shifted; use label_shuffle instead."
        )

    def init(self, key: jax.Array, layout: Layout) -> None:
        layout.check_dense_labels(self.name)

    def rewrite_task(self, key: jax.Array, task: Episodes) -> Episodes:
        y = task.support.y
        shift = jax.random.uniform(key, y.shape[1:][-1:], y.dtype, -self.limit, self.limit)

        def shifted(y: jax.Array) -> jax.Array:
            return y + shift if self.period is None else (y + shift) % self.period

        return Episodes._make(rows._replace(y=shifted(rows.y)) for rows in task)


@dataclasses.dataclass(frozen=True)
class LabelShuffle(Regularizer):
    """The regularizer that `label_shuffle` builds."""

    def check(self, learner: Learner) -> None:
        require(
            learner.objective.ways, "Regression has no classes to shuffle; use label_shift instead."
        )

    def init(self, key: jax.Array, layout: Layout) -> None:
        layout.check_dense_labels(self.name)

    def rewrite_task(self, key: jax.Array, task: Episodes) -> Episodes:
        order = jax.random.permutation(key, task.support.y.shape[-1])
        classes = None if task.support.classes is None else task.support.classes[order]
        return Episodes._make(rows._replace(y=rows.y[..., order], classes=classes) for rows in task)


def label_shift(limit: float = 1.0, *, period: float | None = None) -> Regularizer:
    """Adds one draw from `±limit` to all of a training task's labels, a draw for each target.

    Args:
        limit: The largest shift. Shifts are continuous; the paper also has a discrete form.
        period: Wrap the shifted labels into [0, `period`), for angles.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.zeros((1, 1, 1)))  # One task: x = 0, y = 0.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> def loss(inner):
        ...     model, part = md.models.mlp(()), md.label_shift(0.5)
        ...     learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        ...     return md.meta_loss(learner, md.init(learner, key, episodes), key, episodes).item()
        >>> 0 < loss(md.InnerLoop(steps=0)) <= 0.5**2  # Predicting the true label misses the shift.
        True
        >>> round(loss(md.InnerLoop(steps=1, learning_rate=0.5)), 4)  # The support set reveals it.
        0.0

    References:
        Rajendran, Irpan and Jang, "Meta-learning requires meta-augmentation", NeurIPS 2020.
    """
    require_number("The shift's limit", limit)
    if period is not None:
        require_number("period", period, positive=True)
    return LabelShift(limit, period)


def label_shuffle() -> Regularizer:
    """Permutes each training task's class labels, in its support and query sets alike.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.array([[0]]))  # One task: a row of class 0.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)
        >>> part = md.label_shuffle()
        >>> learner = md.learner(model, md.classification(2), inner=inner, regularizers=part)
        >>> memorised = {"head/bias": np.log([[0.9, 0.1]])}  # Class 0 gets a probability of 90%.
        >>> state = md.with_parameters(md.init(learner, key, episodes), memorised)
        >>> keys = jax.random.split(key, 30)
        >>> losses = np.array([md.meta_loss(learner, state, key, episodes) for key in keys])
        >>> sorted({f"{chance:.0%}" for chance in np.exp(-losses)})  # Of the shuffled label.
        ['10%', '90%']

    References:
        Rajendran, Irpan and Jang, "Meta-learning requires meta-augmentation", NeurIPS 2020.
    """
    return LabelShuffle()
