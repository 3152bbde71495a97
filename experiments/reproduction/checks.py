"""The rules that turn result files into verdicts."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from experiments.reproduction.comparisons import (
    Interval,
    before_adaptation,
    gain,
    lead_before_adaptation,
    score,
)
from experiments.reproduction.methods import METHODS
from experiments.reproduction.records import Record

# As shares of the baseline's score.
NEGLIGIBLE_GAIN, TOLERATED_LOSS = 0.02, 0.05
NEAR_CHANCE = 0.02


class Verdict(enum.IntEnum):
    """A claim is as weak as its weakest check."""

    NOT_SEEN, UNDECIDED, SEEN = range(3)

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


class Check(NamedTuple):
    """`rule` gets the record of each `(setting, method)` in `cells`."""

    words: str
    cells: tuple[tuple[str, str], ...]
    rule: Callable[..., Verdict]

    @property
    def setting(self) -> str:
        return self.cells[0][0]


def beats(setting: str, method: str, baseline: str) -> Check:
    words = f"{METHODS[method].label} beats {METHODS[baseline].label}"
    return Check(words, ((setting, method), (setting, baseline)), is_better)


def is_better(record: Record, baseline: Record) -> Verdict:
    return _decide(gain(record, baseline), 0, NEGLIGIBLE_GAIN * score(baseline).mean)


def is_worse(record: Record, other: Record) -> Verdict:
    return is_better(other, record)


def is_no_worse(record: Record, baseline: Record) -> Verdict:
    least = -TOLERATED_LOSS * score(baseline).mean
    return _decide(gain(record, baseline), least, least)


def is_memorized(record: Record) -> Verdict:
    """By the audit, under every seed or none."""
    found = {seed["verdict"] == "memorized" for seed in record.seeds}
    if len(found) > 1 or any(seed["verdict"] == "inconclusive" for seed in record.seeds):
        return Verdict.UNDECIDED
    return Verdict.SEEN if all(found) else Verdict.NOT_SEEN


def knows_more_beforehand(record: Record, other: Record) -> Verdict:
    lead = lead_before_adaptation(record, other)
    return _decide(lead, 0, NEGLIGIBLE_GAIN * before_adaptation(other).mean)


def is_above_chance(chance: float, record: Record) -> Verdict:
    return _decide(before_adaptation(record), chance + NEAR_CHANCE, chance + NEAR_CHANCE)


def is_at_chance(chance: float, record: Record) -> Verdict:
    return Verdict(Verdict.SEEN - is_above_chance(chance, record))


def _decide(interval: Interval, seen_above: float, not_seen_below: float) -> Verdict:
    if interval.mean - interval.width > seen_above:
        return Verdict.SEEN
    if interval.mean + interval.width < not_seen_below:
        return Verdict.NOT_SEEN
    return Verdict.UNDECIDED
