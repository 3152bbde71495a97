"""The rules that turn result files into verdicts."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from experiments.reproduce.comparisons import (
    Interval,
    before_adaptation,
    gain,
    lead_before_adaptation,
    score,
)
from experiments.reproduce.methods import METHODS
from experiments.reproduce.records import Record

# A smaller gain counts as none, and a smaller loss as no harm. Both are shares of the baseline's
# score. Like the next margin, they are judgements that were fixed before the results.
NEGLIGIBLE_GAIN, TOLERATED_LOSS = 0.02, 0.05
# An accuracy that is less than this above chance counts as at chance.
NEAR_CHANCE = 0.02


class Verdict(enum.IntEnum):
    """Whether an effect was seen. The order lets `min` give a claim its weakest check's verdict."""

    NOT_SEEN, UNDECIDED, SEEN = range(3)

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


class Check(NamedTuple):
    """One test of a claim, on the results of one or two cells.

    Attributes:
        words: What the check asserts.
        cells: The `(setting, method)` of each cell that it needs.
        rule: Maps those cells' records to a verdict.
    """

    words: str
    cells: tuple[tuple[str, str], ...]
    rule: Callable[..., Verdict]

    @property
    def setting(self) -> str:
        return self.cells[0][0]


def beats(setting: str, method: str, baseline: str) -> Check:
    """Returns the check that a method scores better than a baseline in one setting."""
    words = f"{METHODS[method].label} beats {METHODS[baseline].label}"
    return Check(words, ((setting, method), (setting, baseline)), is_better)


def is_better(record: Record, baseline: Record) -> Verdict:
    """Decides whether the gain over the baseline is positive, or at most negligible."""
    return _decide(gain(record, baseline), 0, NEGLIGIBLE_GAIN * score(baseline).mean)


def is_worse(record: Record, other: Record) -> Verdict:
    """Decides whether `other` is better than `record`."""
    return is_better(other, record)


def is_no_worse(record: Record, baseline: Record) -> Verdict:
    """Decides whether any loss against the baseline is within `TOLERATED_LOSS`."""
    least = -TOLERATED_LOSS * score(baseline).mean
    return _decide(gain(record, baseline), least, least)


def is_memorized(record: Record) -> Verdict:
    """Decides whether the audit says "memorized". Mixed or inconclusive seeds are undecided."""
    found = {seed["verdict"] == "memorized" for seed in record.seeds}
    if len(found) > 1 or any(seed["verdict"] == "inconclusive" for seed in record.seeds):
        return Verdict.UNDECIDED
    return Verdict.SEEN if all(found) else Verdict.NOT_SEEN


def knows_more_beforehand(record: Record, other: Record) -> Verdict:
    """Decides whether `record` scores better than `other` on training tasks before adaptation."""
    lead = lead_before_adaptation(record, other)
    return _decide(lead, 0, NEGLIGIBLE_GAIN * before_adaptation(other).mean)


def is_above_chance(chance: float, record: Record) -> Verdict:
    """Decides whether the accuracy on training tasks before adaptation is above chance."""
    return _decide(before_adaptation(record), chance + NEAR_CHANCE, chance + NEAR_CHANCE)


def is_at_chance(chance: float, record: Record) -> Verdict:
    """Returns the opposite verdict to `is_above_chance`."""
    return Verdict(Verdict.SEEN - is_above_chance(chance, record))


def _decide(interval: Interval, seen_above: float, not_seen_below: float) -> Verdict:
    """Returns SEEN or NOT_SEEN if the whole interval is past that threshold, else UNDECIDED."""
    if interval.mean - interval.width > seen_above:
        return Verdict.SEEN
    if interval.mean + interval.width < not_seen_below:
        return Verdict.NOT_SEEN
    return Verdict.UNDECIDED
