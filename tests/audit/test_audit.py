import json

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from helpers import KEY, adapted_scores, make_episodes, take, with_head
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import metadeconf as md
from metadeconf.audit.advice import REMOVED_INPUTS, advice


def offset_tasks(offsets, codes, seed):
    """Tasks with y = their offset, and inputs that hold a one-hot code."""
    generator = np.random.default_rng(seed)

    def rows():
        x = np.repeat(np.eye(8, dtype="f4")[codes][:, None], 4, axis=1)
        noise = 0.05 * generator.normal(size=(len(codes), 4, 1))
        return md.Rows(x, (offsets[:, None, None] + noise).astype("f4"))

    return md.Episodes(rows(), rows())


def trained_report(train, test, inner_rate, steps):
    learner = md.learner(
        md.models.mlp(()),
        md.regression(),
        inner=md.InnerLoop(1, inner_rate),
        optimizer=optax.adam(0.05),
    )
    state = md.init(learner, KEY, train)
    for _ in range(steps):
        state, _ = md.meta_step(learner, state, KEY, train)
    return md.memorization_report(learner, state, KEY, train, test)


CODES = np.arange(200) % 8
BY_CODE = np.linspace(-3, 3, 8)[CODES]
RANDOM, OTHER = np.random.default_rng(0).uniform(-3, 3, (2, 200))


@pytest.mark.parametrize(
    ("train_offsets", "test_offsets", "inner_rate", "steps", "verdict"),
    [
        (BY_CODE, OTHER, 0.05, 200, "memorized"),
        (RANDOM, OTHER, 0.2, 200, "adapts"),
        (BY_CODE, BY_CODE, 0.01, 200, "no_adaptation_needed"),
        (RANDOM, OTHER, 0.001, 0, "not_learned"),
    ],
)
@pytest.mark.slow
def test_planted_problems_get_their_verdicts(
    train_offsets, test_offsets, inner_rate, steps, verdict
):
    train, test = offset_tasks(train_offsets, CODES, 1), offset_tasks(test_offsets, CODES, 2)
    report = trained_report(train, test, inner_rate, steps)
    assert report.verdict == verdict
    assert f"Verdict: {verdict}." in str(report)
    assert json.loads(json.dumps(report.to_dict()))["test"]["after"]["tasks"] == 200


def test_the_scores_match_a_plain_loop():
    train, test = make_episodes(tasks=2), make_episodes(tasks=2, seed=1)
    learner = md.learner(md.models.mlp((4,)), md.regression(), inner=md.InnerLoop(2, 0.1))
    state = md.init(learner, KEY, train)
    report = md.memorization_report(learner, state, KEY, train, test)

    def errors(episodes, donors, steps):
        tasks = (
            md.Episodes(take(episodes.support, donor), take(episodes.query, index))
            for index, donor in enumerate(donors)
        )
        return [
            np.mean((adapted_scores(learner, state, task, steps=steps) - task.query.y) ** 2)
            for task in tasks
        ]

    for scores, episodes in ((report.train, train), (report.test, test)):
        constant = ((episodes.query.y - train.query.y.mean()) ** 2).mean(axis=(1, 2))
        expected = [errors(episodes, *how) for how in (((0, 1), 0), ((0, 1), 2), ((1, 0), 2))]
        for estimate, values in zip(scores, [*expected, constant], strict=True):
            interval = stats.t.ppf(0.975, 1) * stats.sem(values)
            assert estimate == pytest.approx((np.mean(values), interval, 2), rel=1e-3)
    assert report.verdict == "inconclusive"
    assert "too few tasks" in report.explanation


def test_a_diverged_classifier_is_not_mistaken_for_a_guessing_one():
    episodes = make_episodes(tasks=12, ways=3)
    learner = md.learner(md.models.mlp(()), md.classification(3))
    state = with_head(md.init(learner, KEY, episodes), np.full((3, 3), np.nan), np.zeros((1, 3)))
    report = md.memorization_report(learner, state, jax.random.key(1), episodes, episodes)
    assert np.isnan(report.test.after.mean)
    assert (report.verdict, "not finite" in report.explanation) == ("inconclusive", True)


CURES = {
    part.name: part
    for part in (md.feature_swap(), md.query_dropout(0.1, columns=[0]), md.label_shuffle())
}


@given(st.sets(st.sampled_from([*CURES, REMOVED_INPUTS])))
def test_advice_names_every_cure_but_those_in_use(in_use):
    used = [part for name, part in CURES.items() if name in in_use]
    learner = md.learner(md.models.mlp(()), md.classification(2), regularizers=used)
    words = {name: name for name in CURES} | {REMOVED_INPUTS: "removing"}
    text = advice(learner.objective, np.ones((2, 4, 3)), learner, in_use & {REMOVED_INPUTS})
    assert {name for name, word in words.items() if word not in text} == in_use
    assert "label_shuffle" not in advice(md.regression(), np.ones((2, 4, 3)))


@pytest.mark.parametrize(
    ("backbone", "row", "expected"),
    [
        (md.maml(), (4, 4, 1), {"label_shuffle"}),
        (md.reptile(), (3,), {"label_shuffle", "feature_swap"}),
        (md.protonet(), (3,), {"feature_swap", "query_dropout"}),
    ],
)
def test_advice_names_only_cures_that_can_work(backbone, row, expected):
    model, objective = md.models.mlp((2,)), md.classification(2)
    episodes = make_episodes(row=row, ways=2)
    text = advice(objective, episodes.query.x, md.learner(model, objective, backbone=backbone))
    assert {name for name in CURES if name in text} == expected
    cured = md.learner(model, objective, backbone=backbone, regularizers=map(CURES.get, expected))
    jax.eval_shape(lambda: md.init(cured, KEY, episodes))


def test_a_memorised_models_report_advises_only_the_cures_that_it_lacks():
    train, test = offset_tasks(BY_CODE, CODES, 0), offset_tasks(OTHER, CODES, 1)
    inner, part = md.InnerLoop(1, 0.05), md.feature_swap()
    learner = md.learner(md.models.mlp(()), md.regression(), inner=inner, regularizers=part)
    state = with_head(md.init(learner, KEY, train), BY_CODE[:8, None], np.zeros((1, 1)))
    report = md.memorization_report(learner, state, KEY, train, test)
    assert report.verdict == "memorized"
    assert {name for name in CURES if name in report.explanation} == {"query_dropout"}


def test_a_learners_shortcut_and_its_best_known_tasks_are_named_by_their_places():
    train, test = offset_tasks(BY_CODE, CODES, 0), offset_tasks(OTHER, CODES, 1)
    mask = np.ones((200, 4), bool) & (np.arange(200) > 0)[:, None]
    train = train._replace(query=train.query._replace(mask=mask))
    learner = md.learner(md.models.mlp(()), md.regression(), inner=md.InnerLoop(1, 0.05))
    known = BY_CODE[:8, None] * (np.arange(8) == 7)[:, None]  # It knows the last code alone.
    state = with_head(md.init(learner, KEY, train), known, np.zeros((1, 1)))
    report = md.memorization_report(learner, state, KEY, train, test)
    assert report.columns[0] == 7
    assert [place % 8 for place in report.most_memorised] == [7] * 5
    assert report.cost is None


def test_statistics_of_the_support_set_count_as_reading_it():
    # Each label is the input less its task's offset, which batch norm alone removes.
    generator = np.random.default_rng(0)
    y = generator.normal(size=(50, 60, 1)).astype("f4")
    x = y + 5 * generator.normal(size=(50, 1, 1)).astype("f4")
    episodes = md.Episodes(md.Rows(x[:, :50], y[:, :50]), md.Rows(x[:, 50:], y[:, 50:]))
    learner = md.learner(
        nn.BatchNorm(use_running_average=False), md.regression(), inner=md.InnerLoop(0)
    )
    state = with_head(md.init(learner, KEY, episodes), [[1]], [[0]])
    assert md.memorization_report(learner, state, KEY, episodes, episodes).verdict == "adapts"
    assert np.isnan(md.evaluate(learner, state, take(episodes, slice(1))).ci95)
