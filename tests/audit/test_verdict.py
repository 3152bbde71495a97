"""The rules, on made-up errors."""

import dataclasses

import numpy as np
import pytest

from metadeconf.audit.effects import Effect
from metadeconf.audit.evidence import Cost, Evidence
from metadeconf.audit.measuring import Fold, TrainedOn
from metadeconf.audit.report import report_of
from metadeconf.audit.shortcuts import Shortcut
from metadeconf.audit.verdict import Skills


def evidence_of(seen, held_out, constant):
    """Takes each task's errors before adaptation, after it, and on another task's support set."""
    tasks = np.arange(len(constant))

    def scorer(errors):
        def score(trial):
            place = 0 if not trial.adapts else 1 if (trial.supports == tasks).all() else 2
            return np.stack([errors[place]] * 2, axis=-1)[None]

        return score

    fold = Fold(None, np.roll(tasks, 1), tasks.tolist(), np.stack([constant] * 2, axis=-1))
    models = {"seen_by": [TrainedOn(scorer(seen))]}, {"held_out_by": scorer(held_out)}
    return Evidence.of([fold._replace(**fields) for fields in models])


def with_skills(train, test, spread, tasks=100):
    random = np.random.default_rng(0)
    scale = random.lognormal(0, spread, tasks)
    errors = (
        (1 - np.array(skills))[:, None] * scale * random.lognormal(0, spread, (3, tasks))
        for skills in (train, test)
    )
    return evidence_of(*errors, scale)


@pytest.mark.parametrize(
    ("train", "test", "spread", "verdict", "phrase"),
    [
        ((0.0, 0.95, 0.9), (0.0, 0.3, 0.0), 0.001, "memorized", "makes up 32%"),
        ((0.3, 0.9, 0.0), (0.0, 0.6, 0.0), 0.001, "memorized", "makes up 67%"),
        ((-8.0, 0.6, -3.0), (-8.0, 0.1, -3.0), 0.1, "memorized", "carries over"),
        ((0.99, 0.99, 0.99), (0.92, 0.92, 0.92), 0.01, "no_adaptation_needed", "solves"),
        ((0.3, 0.3, 0.3), (0.3, 0.3, 0.3), 0.01, "no_adaptation_needed", "beats a constant"),
        ((0.0, 0.02, 0.0), (0.0, 0.02, 0.0), 0.01, "not_learned", "little better"),
        ((0.0, 0.95, 0.0), (0.0, 0.6, 0.0), 0.1, "adapts", "higher on new tasks"),
        ((0.9, 0.95, 0.9), (0.0, 0.94, 0.0), 0.1, "adapts", "reads its support set"),
        ((0.7, 0.7, 0.7), (0.7, 0.7, 0.7), 0.7, "inconclusive", "tasks would tell"),
    ],
)
def test_verdicts_without_a_cost(train, test, spread, verdict, phrase):
    report = report_of(with_skills(train, test, spread), "mse")
    assert report.verdict == verdict
    assert phrase in report.explanation


CLEAR, SLIGHT, UNSURE = Effect(0.2, 0.1, 0.3), Effect(0.02, 0.01, 0.03), Effect(0.2, -0.1, 0.6)
NONE = Effect(0.0, -0.01, 0.01)


@pytest.mark.parametrize(
    ("cost", "verdict"),
    [
        (Cost(CLEAR, CLEAR, CLEAR), "memorized"),
        (Cost(UNSURE, CLEAR, CLEAR), "memorized"),
        (Cost(SLIGHT, SLIGHT, CLEAR), "adapts"),  # It is significant, but too small.
        (Cost(UNSURE, UNSURE, CLEAR), "inconclusive"),
    ],
)
def test_a_measured_cost_decides_even_where_training_tasks_are_plainly_known(cost, verdict):
    evidence = with_skills((0.3, 0.9, 0.0), (0.0, 0.6, 0.0), 0.1)
    costed = dataclasses.replace(evidence, cost=cost, shortcuts=[Shortcut(["id"], CLEAR, NONE)])
    report = report_of(costed, "mse")
    assert (report.verdict, report.cost) == (verdict, cost.mean)
    assert (
        (report.tasks_needed or 0) > 200 if verdict == "inconclusive" else not report.tasks_needed
    )


def test_costly_columns_are_only_noise_where_all_tasks_are_alike():
    evidence = with_skills((0.99, 0.99, 0.99), (0.97, 0.97, 0.97), 0.01)
    costed = dataclasses.replace(
        evidence, cost=Cost(CLEAR, CLEAR, NONE), shortcuts=[Shortcut(["id"], CLEAR, NONE)]
    )
    assert report_of(costed, "mse").verdict == "no_adaptation_needed"


def test_too_few_tasks_stay_inconclusive_and_are_told_how_many_it_takes():
    report = report_of(with_skills((0.9, 0.9, 0.9), (0.0, 0.0, 0.0), 0.01, tasks=5), "mse")
    assert (report.verdict, report.tasks_needed) == ("inconclusive", 20)


def test_a_few_huge_tasks_do_not_hide_the_gain_from_adapting():
    scale = np.random.default_rng(0).lognormal(0, 4, 100)
    errors = np.outer([1, 0.03, 2], scale)
    assert report_of(evidence_of(errors, errors, scale), "mse").verdict == "adapts"


def test_one_task_that_diverges_does_not_hide_memorization():
    ones = np.ones(200)
    held_out = [ones, np.r_[1e9, 0.7 * ones[1:]], ones]
    assert report_of(evidence_of([0.05 * ones] * 3, held_out, ones), "mse").verdict == "memorized"


def test_skill_is_0_for_the_constant_however_skewed_its_errors():
    errors = np.r_[1e6, np.ones(199)]
    assert Skills.of(np.stack([errors] * 4)).after.mean() == pytest.approx(0, abs=1e-9)
