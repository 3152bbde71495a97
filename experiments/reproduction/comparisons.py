"""Intervals for a cell, and for the difference between two on the same test tasks."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from experiments.reproduction.records import Record
from metadeconf.analysis.evaluation import Estimate

# One seed shows no spread, so this share of the baseline's score stands in for the seeds' interval.
ONE_SEED_ALLOWANCE = 0.05


class Interval(NamedTuple):
    """A mean, and the half-widths of its 95% intervals. One seed has none, and gets NaN."""

    mean: float
    over_tasks: float
    over_seeds: float

    @property
    def width(self) -> float:
        """Both together."""
        return math.hypot(self.over_tasks, np.nan_to_num(self.over_seeds))


def sign_of(metric: str) -> int:
    """1 where higher is better."""
    return -1 if metric == "mse" else 1


def score(record: Record) -> Interval:
    estimate = Estimate.of(np.array(record.scores))
    return Interval(estimate.mean, estimate.ci95, _over_seeds(_means(record)))


def before_adaptation(record: Record) -> Interval:
    """The score on training tasks."""
    estimates = [Estimate.from_dict(seed["before"]) for seed in record.seeds]
    means, widths, _ = np.transpose(estimates)
    return Interval(means.mean(), widths.mean(), _over_seeds(means))


def gain(record: Record, baseline: Record) -> Interval:
    """Positive where `record` is better. Tasks are paired; seeds are not."""
    differences = Estimate.of(np.subtract(record.scores, baseline.scores))
    over_seeds = _over_seeds(_means(record), _means(baseline))
    if math.isnan(over_seeds):
        over_seeds = ONE_SEED_ALLOWANCE * score(baseline).mean
    return Interval(sign_of(record.metric) * differences.mean, differences.ci95, over_seeds)


def _means(record: Record) -> np.ndarray:
    return np.array([seed["test"] for seed in record.seeds])


def _over_seeds(*groups: np.ndarray) -> float:
    """Student's interval for one group's mean, or for the difference of two."""
    if min(map(len, groups)) < 2:
        return math.nan
    freedom = sum(len(group) - 1 for group in groups)
    variance = sum(len(group) * group.var() for group in groups) / freedom
    return stats.t.ppf(0.975, freedom) * math.sqrt(sum(variance / len(group) for group in groups))
