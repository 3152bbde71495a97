"""Turns the audit's measurements into a verdict. `docs/audit.md` gives the rules in prose."""

from typing import NamedTuple

import numpy as np

from metadeconf.audit.evaluation import Estimate

# Differences in skill below this are too small to act on.
_MATERIAL = 0.05
_LEARNED = 0.1
_SOLVED = 0.5
# A smaller lead on training tasks is ordinary overfitting.
_RECOGNISED, _RECOGNISED_SHARE = 0.1, 0.2
_CARRIED_OVER = 1 / 3
# With fewer tasks, the intervals are not to be trusted.
LEAST_TASKS = 10
# Without a cap, one task that diverges would widen every interval until nothing could be told.
_WORST_RELATIVE_ERROR = 10


class Skills(NamedTuple):
    """Each task's skill: 0 for a constant prediction's error, and 1 for no error."""

    before: np.ndarray
    after: np.ndarray
    swapped: np.ndarray

    @property
    def unaided(self) -> np.ndarray:
        """Returns the better of the two ways to answer without the task's own support set."""
        return max(self.before, self.swapped, key=np.mean)


def skill(errors: np.ndarray, constant_errors: np.ndarray) -> np.ndarray:
    scale = constant_errors.mean()
    capped = np.minimum(errors, np.maximum(_WORST_RELATIVE_ERROR * scale, constant_errors))
    with np.errstate(divide="ignore", invalid="ignore"):
        return 1 - capped / scale


def judge(train: Skills, test: Skills) -> tuple[str, str]:
    """Returns the verdict, and its reason in plain words."""
    if min(len(train.after), len(test.after)) < LEAST_TASKS:
        return "inconclusive", (
            f"There are too few tasks to tell. Give at least {LEAST_TASKS} training tasks and "
            f"{LEAST_TASKS} held-out tasks."
        )
    if not all(np.isfinite(values).all() for values in (*train, *test)):
        return "inconclusive", (
            "Some scores are not finite, or all labels are the same. Check the data, and that "
            "the model can answer from an empty support set. If gradient steps diverge, lower the "
            "inner learning rate or clip the inner gradients."
        )

    train_after, test_after = Estimate.of(train.after), Estimate.of(test.after)
    shortcut = _difference(train.unaided, test.unaided)
    shortfall = _difference(train.after, test.after)
    # Paired, since both are measured on the same tasks.
    gain = Estimate.of(test.after - test.unaided)
    # All that separates a new task without its support set from a known task with its own.
    span = train_after.mean - test.unaided.mean()
    recognises = (
        train.unaided.mean() >= _LEARNED
        and _material(shortcut)
        and shortcut.mean >= max(_RECOGNISED, _RECOGNISED_SHARE * span)
    )

    if recognises and _material(shortfall):
        made_up = max((test_after.mean - test.unaided.mean()) / span, 0)
        return "memorized", (
            "The model has memorised training tasks: it answers them without their support sets, "
            "and does worse on held-out tasks even after adapting. Adaptation makes up "
            f"{made_up:.0%} of the gap."
        )
    if (
        train_after.low >= _LEARNED
        and _material(shortfall)
        and test_after.mean <= _CARRIED_OVER * train_after.mean
    ):
        return "memorized", (
            "The model has memorised training tasks: it needs their support sets, but little of "
            "what it has learned carries over to held-out tasks."
        )
    if max(train_after.high, test_after.high, Estimate.of(test.before).high) < _LEARNED:
        return "not_learned", (
            "The model does little better than a constant prediction, on training tasks too. "
            "Train longer, or tune the inner and outer learning rates."
        )
    if _material(gain) and test_after.low > 0:
        reason = "The model reads its support set: on held-out tasks, their own one helps it."
        if recognises and shortfall.high < _MATERIAL:
            reason += " It also recognises training tasks, but held-out tasks hardly suffer."
        elif recognises:
            reason += " It also recognises training tasks; audit more tasks to see at what cost."
        elif _material(shortfall):
            reason += " It does better on training tasks, so more of them should help."
        return "adapts", reason
    if Estimate.of(test.before).low >= _SOLVED and gain.high < _MATERIAL:
        return "no_adaptation_needed", (
            "The model solves held-out tasks before it adapts, and adapting adds little. One "
            "ordinary model may serve all of these tasks."
        )
    return "inconclusive", (
        "The scores show neither memorization nor a clear gain from adaptation. Train longer, "
        "tune the inner learning rate, or audit more tasks."
    )


def _difference(first: np.ndarray, second: np.ndarray) -> Estimate:
    """The difference between the means of two separate sets of tasks."""
    one, other = Estimate.of(first), Estimate.of(second)
    return Estimate(one.mean - other.mean, np.hypot(one.ci95, other.ci95), one.tasks + other.tasks)


def _material(difference: Estimate) -> bool:
    return difference.mean >= _MATERIAL and difference.low > 0
