"""Compares two conditions by the ratio of their errors, with an interval over tasks.

Errors are arrays with a row for each task, and NaN where a task lacks the condition. Tasks that
have both conditions are paired, so the differences between tasks cancel.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# A typical error counts as at least this share of the floor, so that a ratio stays finite.
# The value is a rule of thumb.
_LEAST_SHARE = 0.01


class Effect(NamedTuple):
    """The relative increase of one error over another, with its 95% interval.

    A `Report` gives its effects, its cost and its cures in this form.

    Attributes:
        value: The increase, where 0.18 stands for 18% higher. It is NaN if it is unknown.
        low: The lower end of the interval.
        high: The upper end of the interval.

    Example:
        >>> import metadeconf as md
        >>> print(md.Effect(0.18, 0.05, 0.32))
        18% (5% to 32%)
    """

    value: float
    low: float
    high: float

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Effect":
        """Reads an effect from JSON, which has null for what is not finite."""
        return cls._make(np.nan if stored[name] is None else stored[name] for name in cls._fields)

    @classmethod
    def around(cls, log_ratio: float, margin: float) -> "Effect":
        """Builds an effect from the log ratio of two errors and the half-width of its interval."""
        with np.errstate(over="ignore"):
            return cls._make(np.expm1(log_ratio + margin * np.array([0, -1, 1])).tolist())

    @property
    def margin(self) -> float:
        """Returns half of the interval's width, on the scale of the ratio's logarithm."""
        return float(np.log1p(self.high) - np.log1p(self.value))

    def with_more_tasks(self, factor: float) -> "Effect":
        """Widens the interval of a cost, so that it holds for `factor` times the training tasks.

        What a model gets wrong by chance falls at most in proportion to the number of tasks.
        """
        return self._replace(
            low=min(self.low, self.low / factor), high=max(self.high, self.high / factor)
        )

    @property
    def as_saving(self) -> "Effect":
        """Returns the effect as a reduction of the higher error: 25% higher is a saving of 20%."""
        return Effect._make(excess / (1 + excess) for excess in self)

    def __str__(self) -> str:
        return "{} ({} to {})".format(*map(_percent, self))


UNKNOWN = Effect(np.nan, np.nan, np.nan)


class _LogError(NamedTuple):
    """The logarithm of an average error, with what is needed for its standard error.

    Attributes:
        influence: Each task's contribution to the sampling error of `value`, by the delta method.
            It is 0 for a task without a score.
        known: Marks the tasks that have a score.
    """

    value: float
    influence: np.ndarray
    known: np.ndarray


def typical_ratio(higher: np.ndarray, lower: np.ndarray, floor: float) -> Effect:
    """Compares geometric means of errors, so that each task counts alike whatever its scale.

    The geometric mean is what a normal likelihood compares if each task has its own noise level.
    The `floor` is added to each error first, since errors near 0 would otherwise dominate. Errors
    may have a second axis, for several measurements of a task.
    """
    return _ratio(_typical(higher, floor), _typical(lower, floor))


def mean_ratio(higher: np.ndarray, lower: np.ndarray, folds: np.ndarray) -> Effect:
    """Compares the mean errors of two training procedures.

    `folds` gives each task's cross-validation fold. Each fold has separately trained models, so the
    spread between folds shows the randomness of training. The interval is the wider of that over
    tasks and that over folds.
    """
    from scipy import special  # Slow to import.

    first, second = _mean(higher), _mean(lower)
    over_tasks, count = _ratio(first, second), len(np.unique(folds[first.known]))
    if count < 2:
        return over_tasks
    by_fold = np.bincount(folds, first.influence - second.influence)
    error = np.sqrt(np.square(by_fold).sum() * count / (count - 1))
    margin = max(over_tasks.margin, special.stdtrit(count - 1, 0.975) * error)
    return Effect.around(first.value - second.value, margin)


def _ratio(first: _LogError, second: _LogError) -> Effect:
    """Returns the ratio of two average errors, with Student's 95% interval over tasks."""
    from scipy import special  # Slow to import.

    count = min(first.known.sum(), second.known.sum())
    if count < 2:
        return UNKNOWN
    error = np.sqrt(np.square(first.influence - second.influence).sum() * count / (count - 1))
    return Effect.around(first.value - second.value, special.stdtrit(count - 1, 0.975) * error)


def _typical(errors: np.ndarray, floor: float) -> _LogError:
    """Returns the log of the geometric mean error, with `floor` added before and removed after."""
    logs = np.ma.masked_invalid(np.log(errors + floor).reshape(len(errors), -1))
    mean, influence, known = _average(logs.mean(1).filled(np.nan))
    typical = max(np.exp(mean) - floor, _LEAST_SHARE * floor)
    return _LogError(np.log(typical), influence * np.exp(mean) / typical, known)


def _mean(errors: np.ndarray) -> _LogError:
    """Returns the log of the arithmetic mean error."""
    mean, influence, known = _average(errors)
    mean = max(mean, 1e-300)
    return _LogError(np.log(mean), influence / mean, known)


def _average(values: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Returns the mean without NaNs, each value's influence on it, and a mask of those used."""
    known = ~np.isnan(values)
    count = max(known.sum(), 1)
    mean = values[known].sum() / count
    return mean, np.where(known, values - mean, 0) / count, known


def _percent(share: float) -> str:
    """Formats a share as a whole percentage with at most two significant digits."""
    if not np.isfinite(share):
        return "unknown"
    return f"{float(f'{100 * share:.2g}') if abs(share) >= 0.1 else round(100 * share):,.0f}%"
