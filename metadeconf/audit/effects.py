"""Compares two conditions by the ratio of their errors, with an interval over tasks.

Errors are arrays with a row for each task, and NaN where a task lacks the condition. Tasks that
have both conditions are paired, so the differences between tasks cancel.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# A typical error counts as at least this share of the floor, so that a ratio stays finite.
_LEAST_SHARE = 0.01


class Effect(NamedTuple):
    """Says how much higher one error is than another: 0.18 stands for 18%.

    `low` and `high` are the ends of its 95% interval.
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
        """Returns the share of the higher error that the other condition saves."""
        return Effect._make(excess / (1 + excess) for excess in self)

    def __str__(self) -> str:
        return "{} ({} to {})".format(*map(_percent, self))


UNKNOWN = Effect(np.nan, np.nan, np.nan)


class _LogError(NamedTuple):
    """Holds the logarithm of an average error, and each task's share of its sampling error."""

    value: float
    influence: np.ndarray
    known: np.ndarray


def typical_ratio(higher: np.ndarray, lower: np.ndarray, floor: float) -> Effect:
    """Compares the errors of a typical task, so that each task counts alike whatever its scale.

    The average is geometric. That is the normal likelihood's own, if each task has its own noise
    level. The `floor` is added to each error first, since errors near 0 would otherwise decide it.
    Errors may have a second axis, for several measurements of a task.
    """
    return _ratio(_typical(higher, floor), _typical(lower, floor))


def mean_ratio(higher: np.ndarray, lower: np.ndarray, folds: np.ndarray) -> Effect:
    """Compares the mean errors of two ways to train.

    Each of the `folds` has its own trained models, so their spread shows how much the result owes
    to the luck of training. The interval is the wider of that over tasks and that over folds.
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
    from scipy import special  # Slow to import.

    count = min(first.known.sum(), second.known.sum())
    if count < 2:
        return UNKNOWN
    error = np.sqrt(np.square(first.influence - second.influence).sum() * count / (count - 1))
    return Effect.around(first.value - second.value, special.stdtrit(count - 1, 0.975) * error)


def _typical(errors: np.ndarray, floor: float) -> _LogError:
    logs = np.ma.masked_invalid(np.log(errors + floor).reshape(len(errors), -1))
    mean, influence, known = _average(logs.mean(1).filled(np.nan))
    typical = max(np.exp(mean) - floor, _LEAST_SHARE * floor)
    return _LogError(np.log(typical), influence * np.exp(mean) / typical, known)


def _mean(errors: np.ndarray) -> _LogError:
    mean, influence, known = _average(errors)
    mean = max(mean, 1e-300)
    return _LogError(np.log(mean), influence / mean, known)


def _average(values: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    known = ~np.isnan(values)
    count = max(known.sum(), 1)
    mean = values[known].sum() / count
    return mean, np.where(known, values - mean, 0) / count, known


def _percent(share: float) -> str:
    if not np.isfinite(share):
        return "unknown"
    return f"{float(f'{100 * share:.2g}') if abs(share) >= 0.1 else round(100 * share):,.0f}%"
