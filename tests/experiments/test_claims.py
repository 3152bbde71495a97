"""Intervals and verdicts, on made-up results."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from experiments.reproduce import checks
from experiments.reproduce.checks import Verdict
from experiments.reproduce.claims import CLAIMS, readings_left_open, verdict_in_words
from experiments.reproduce.comparisons import gain, score
from experiments.reproduce.markdown import each_check_text
from experiments.reproduce.records import Record, write_record
from experiments.reproduce.study import Study

TASKS = np.linspace(-0.1, 0.1, 100)


def record(*means, metric="accuracy", before=0.5, verdicts=("memorized",) * 3):
    seeds = [
        {"test": mean, "verdict": verdict, "before": {"mean": before, "ci95": 0.005, "tasks": 100}}
        for mean, verdict in zip(means, verdicts, strict=False)
    ]
    return Record(metric=metric, seeds=seeds, scores=(np.mean(means) + TASKS).tolist())


@given(st.integers(0, 2**32 - 1))
def test_intervals_agree_with_scipys(seed):
    first, second = np.random.default_rng(seed).normal(5, 1, (2, 3, 2000))
    ours, baseline = (
        Record(metric="mse", seeds=[{"test": row.mean()} for row in runs], scores=runs.mean(0))
        for runs in (first, second)
    )
    found = gain(ours, baseline)
    paired = stats.ttest_rel(second.mean(0), first.mean(0)).confidence_interval()
    seeds = stats.ttest_ind(second.mean(1), first.mean(1)).confidence_interval()
    assert found.mean + found.over_tasks == pytest.approx(paired.high, abs=1e-4)
    assert found.mean - found.over_seeds == pytest.approx(seeds.low)
    one_sample = stats.ttest_1samp(first.mean(1), 0).confidence_interval()
    assert score(ours).mean + score(ours).over_seeds == pytest.approx(one_sample.high)


BASELINE = record(0.499, 0.5, 0.501)


@pytest.mark.parametrize(
    ("means", "better", "no_worse"),
    [
        ((0.509, 0.51, 0.511), "seen", "seen"),
        ((0.499, 0.5, 0.501), "not seen", "seen"),
        ((0.4, 0.52, 0.64), "undecided", "undecided"),
        ((0.399, 0.4, 0.401), "not seen", "not seen"),
        ((0.52,), "undecided", "seen"),  # One seed must lead by 3 points.
        ((0.535,), "seen", "seen"),
    ],
)
def test_the_rules_on_gains(means, better, no_worse):
    assert checks.is_better(record(*means), BASELINE).words == better
    assert checks.is_no_worse(record(*means), BASELINE).words == no_worse


@pytest.mark.parametrize(("error", "expected"), [(1.91, "undecided"), (1.89, "seen")])
def test_one_seeds_error_must_be_a_twentieth_lower(error, expected):
    assert checks.is_better(record(error, metric="mse"), record(2, metric="mse")).words == expected


@pytest.mark.parametrize(
    ("before", "expected"), [(0.54, "seen"), (0.52, "undecided"), (0.47, "not seen")]
)
def test_one_seed_has_its_allowance_before_adaptation_too(before, expected):
    assert checks.knows_more_beforehand(record(0.5, before=before), BASELINE).words == expected


def test_a_lower_error_is_better():
    low, high = record(0.4, metric="mse"), record(0.5, metric="mse")
    assert (checks.is_better(low, high), checks.is_worse(low, high)) == (2, 0)


@pytest.mark.parametrize(
    ("before", "expected"), [(0.05, "seen"), (0.068, "undecided"), (0.09, "not seen")]
)
def test_chance_means_within_two_points(before, expected):
    assert checks.is_at_chance(0.05, record(0.5, before=before)).words == expected


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["memorized"] * 2, Verdict.SEEN),
        (["memorized", "adapts"], Verdict.UNDECIDED),
        (["inconclusive"] * 2, Verdict.UNDECIDED),
        (["adapts", "not_learned"], Verdict.NOT_SEEN),
    ],
)
def test_memorization_needs_every_seed(verdicts, expected):
    assert checks.is_memorized(record(0.5, 0.5, verdicts=verdicts)) is expected


def test_a_claim_is_as_weak_as_its_weakest_check_and_names_a_reading_that_saves_it(tmp_path):
    study, claim_checks = Study("cpu", tmp_path), CLAIMS[1].checks_in("omniglot_1")

    def after(reading, results):
        for method, result in results.items():
            write_record(study.folder, study.under(reading).cell("omniglot_1", method), result)
        return verdict_in_words(study, claim_checks)

    helped = {"maml": record(0.3), "bins": record(0.4), "dropout": record(0.4)}
    assert after("primary", helped) == "undecided"
    assert after("primary", {"maml+cures": Record(failure="Out of memory.")}) == "undecided"
    assert after("primary", {"maml+cures": record(0.3)}) == "not seen"
    listed = each_check_text(study)
    assert "| 2 | `omniglot_1` | MAML + bins beats MAML | seen |" in listed
    assert "| 2 | `omniglot_1` | MAML + the cures beats MAML + bins | not seen |" in listed
    left = readings_left_open(study, claim_checks)
    assert "a mask for each row" in left
    assert "no early stopping" not in left
    saved = {"dropout": record(0.4), "maml+cures": record(0.5)}
    assert after("per_row", saved) == "seen only with a mask for each row"
    assert readings_left_open(study, claim_checks) == []
    assert after("features", saved) == "seen only with 2 other readings"
    assert after("primary", {"maml+cures": record(0.5)}) == "seen"
    assert verdict_in_words(study, CLAIMS[1].checks) == "undecided"  # No sinusoid has been run.
