"""Intervals for a cell, and for the difference between two on the same test tasks."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

import metadeconf as md
from experiments.reproduce.records import Record

# One seed shows no spread, so these stand in for the half-width of a difference's interval over
# seeds: the first for accuracy, and the second as a share of any other baseline score. Both are
# judgements.
ONE_SEED_POINTS, ONE_SEED_SHARE = 0.03, 0.05


class Interval(NamedTuple):
    """A mean, and the half-widths of its 95% intervals. With one seed, `over_seeds` is NaN."""

    mean: float
    over_tasks: float
    over_seeds: float

    @property
    def width(self) -> float:
        """The half-width over tasks and seeds together, as the root of their squares' sum."""
        return math.hypot(self.over_tasks, np.nan_to_num(self.over_seeds))


def sign_of(metric: str) -> int:
    """Returns 1 for a metric where higher is better, and otherwise -1."""
    return -1 if metric == "mse" else 1


def score(record: Record) -> Interval:
    """Returns a cell's mean test score, with its intervals."""
    estimate = md.Estimate.of(np.array(record.scores))
    return Interval(estimate.mean, estimate.ci95, _over_seeds(_means(record)))


def before_adaptation(record: Record) -> Interval:
    """Returns a cell's score on training tasks before adaptation, with its intervals."""
    means, widths = _before(record)
    return Interval(means.mean(), widths.mean(), _over_seeds(means))


def gain(record: Record, baseline: Record) -> Interval:
    """Returns how much better `record` tests than `baseline`. Tasks are paired; seeds are not."""
    differences = md.Estimate.of(np.subtract(record.scores, baseline.scores))
    over_seeds = _between_seeds(record.metric, _means(record), _means(baseline))
    return Interval(sign_of(record.metric) * differences.mean, differences.ci95, over_seeds)


def lead_before_adaptation(record: Record, other: Record) -> Interval:
    """Returns how much better `record` is than `other` before adaptation. Nothing is paired."""
    (means, widths), (other_means, other_widths) = _before(record), _before(other)
    return Interval(
        sign_of(record.metric) * (means.mean() - other_means.mean()),
        math.hypot(widths.mean(), other_widths.mean()),
        _between_seeds(record.metric, means, other_means),
    )


def _before(record: Record) -> np.ndarray:
    """Returns the means and half-widths of the score before adaptation, as `[2, seeds]`."""
    return np.transpose([md.Estimate.from_dict(seed["before"])[:2] for seed in record.seeds])


def _between_seeds(metric: str, means: np.ndarray, baselines: np.ndarray) -> float:
    """Returns the half-width over seeds of a difference, or its stand-in if a side has one seed."""
    allowance = ONE_SEED_POINTS if metric == "accuracy" else ONE_SEED_SHARE * baselines.mean()
    return float(np.nan_to_num(_over_seeds(means, baselines), nan=allowance))


def _means(record: Record) -> np.ndarray:
    """Returns each seed's mean test score."""
    return np.array([seed["test"] for seed in record.seeds])


def _over_seeds(*groups: np.ndarray) -> float:
    """Returns the half-width of Student's 95% interval, for one mean or the difference of two."""
    if min(map(len, groups)) < 2:
        return math.nan
    freedom = sum(len(group) - 1 for group in groups)
    variance = sum(len(group) * group.var() for group in groups) / freedom
    return stats.t.ppf(0.975, freedom) * math.sqrt(sum(variance / len(group) for group in groups))
