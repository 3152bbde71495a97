"""`audit_training`, on predictors whose memory is known by construction."""

import json
import re

import jax
import numpy as np
import pytest
from helpers import KEY
from hypothesis import given
from hypothesis import strategies as st

import metadeconf as md
from metadeconf.audit.paired import _withheld_rows

TASKS, SHOTS, QUERIES = 120, 4, 16
NAMES = ["dose", "serial", "size"]


def table(tasks=TASKS, noise=0.3):
    """Labels are the dose, plus the task's size, level and noise. The serial says nothing."""
    random = np.random.default_rng(0)
    level, serial, size = random.normal(size=(3, tasks, 1)).repeat(SHOTS + QUERIES, axis=2)
    dose = random.normal(size=level.shape)
    y = (dose + 3 * size + level + noise * random.normal(size=level.shape))[..., None]
    x = np.stack([dose, serial, size], axis=-1).astype("f4")
    return md.Episodes(md.Rows(x[:, :SHOTS], y[:, :SHOTS]), md.Rows(x[:, SHOTS:], y[:, SHOTS:]))


def pooled(x):
    return x[..., :1] + 3 * x[..., 2:]


def adapting(_):
    return lambda support, x: pooled(x) + (support.y - pooled(support.x)).mean()


def knowing_tasks(tasks):
    """Takes half of the level from the training task with the nearest serial number."""
    serials, levels = tasks.query.x[:, 0, 1], (tasks.query.y - pooled(tasks.query.x)).mean(1)
    if not np.ptp(serials):
        return adapting(tasks)

    def predict(support, x):
        known = pooled(x) + levels[np.abs(serials - x[0, 1]).argmin()]
        return (known + adapting(tasks)(support, x)) / 2

    return predict


def knowing_rows(tasks):
    labels = dict(zip(tasks.query.x[..., 0].ravel(), tasks.query.y.ravel(), strict=True))

    def predict(support, x):
        usual = adapting(tasks)(support, x)[:, 0]
        return np.array([[labels.get(*pair)] for pair in zip(x[:, 0], usual, strict=True)])

    return predict


def audit(train, episodes=None, **options):
    episodes = episodes or table()
    return md.audit_training(train, md.regression(), KEY, episodes, column_names=NAMES, **options)


@pytest.fixture(scope="module")
def memorised():
    return audit(knowing_tasks, cures={"the same": knowing_tasks, "plain": adapting})


def test_a_shortcut_is_named_and_its_cost_is_the_true_one(memorised):
    assert (memorised.verdict, memorised.columns) == ("memorized", ["serial"])
    # Half of the difference of two levels, beside the noise of the query and of the support's mean.
    noise = 0.3**2
    true_cost = (2 / 4 + noise + noise / SHOTS / 4) / (noise + noise / SHOTS) - 1
    assert memorised.cost.low < true_cost < memorised.cost.high < 2 * true_cost
    assert memorised.effects["recognition"].low > 2
    assert abs(memorised.effects["rows"].value) < 0.2
    assert len(memorised.tasks) == TASKS
    assert np.mean(memorised.tasks, axis=0)[1] == pytest.approx(memorised.test.after.mean)


def test_cures_are_measured_and_a_report_survives_json(memorised):
    assert memorised.cures["the same"].value == 0
    assert memorised.cures["plain"].value == pytest.approx(memorised.cost.value)
    assert f"saved {memorised.cost.as_saving}" in memorised.explanation
    assert md.Report.from_dict(json.loads(json.dumps(memorised.to_dict()))) == memorised


def test_remembered_rows_are_not_taken_for_a_recognised_task():
    report = audit(knowing_rows)
    assert (report.verdict, report.columns, report.cost) == ("adapts", [], None)
    assert report.effects["recognition"].value == pytest.approx(0, abs=1e-6)
    assert report.effects["rows"].low > 10


def test_tasks_that_merely_differ_show_no_lead_and_need_no_more_training():
    calls = []
    report = audit(lambda tasks: calls.append(tasks) or adapting(tasks), cures={"no": pytest.fail})
    assert report.verdict == "adapts"
    assert report.effects["lead"] == pytest.approx((0, 0, 0), abs=1e-6)
    assert report.effects["differences"].low > 5
    assert [tasks.query.x.shape for tasks in calls] == [(90, 14, 3)] * 4
    serials = [set(tasks.support.x[:, 0, 1]) for tasks in calls]
    assert (len(set.union(*serials)), set.intersection(*serials)) == (TASKS, set())


def test_without_columns_the_most_memorised_tasks_are_named():
    episodes = table()
    known = episodes.query.x[[7, 30, 99], 0, 1]

    def train(tasks):
        serials = tasks.query.x["row"][:, 0, 1]
        answers = dict(zip(serials, tasks.query.y.mean(1), strict=True))
        return lambda support, x: np.tile(
            answers.get(x["row"][0, 1], 50) if x["row"][0, 1] in known else support.y.mean(),
            (len(x["row"]), 1),
        )

    opaque = md.Episodes._make(rows._replace(x={"row": rows.x}) for rows in episodes)
    report = md.audit_training(train, md.regression(), KEY, opaque)
    assert set(report.most_memorised[:3]) == {7, 30, 99}


def test_each_printed_column_has_a_heading_that_stands_alone(memorised):
    effects, shortcuts = (text.splitlines()[0] for text in str(memorised).split("\n\n")[1:3])
    assert re.split("  +", effects) == ["effect", "comparison", "rise in typical error"]
    assert re.split("  +", shortcuts) == [
        "columns taken from another task",
        "error rise on training tasks",
        "error rise on new tasks",
    ]


def test_padding_reaches_no_score_and_no_other_task(memorised):
    def padded(rows):
        x, y = (
            np.pad(array, ((0, 0), (0, 3), (0, 0)), constant_values=np.nan) for array in rows[:2]
        )
        return md.Rows(x, y, ~np.isnan(y[..., 0]))

    def train(tasks):
        real = np.argsort(~tasks.query.mask, axis=1, kind="stable")[:, :12, None]
        query = md.Rows._make(
            (*(np.take_along_axis(array, real, 1) for array in tasks.query[:2]), *[None] * 4)
        )
        return knowing_tasks(tasks._replace(query=query))

    report = audit(train, md.Episodes._make(map(padded, table())))
    assert (report.verdict, report.columns) == ("memorized", ["serial"])
    assert report.cost.value == pytest.approx(memorised.cost.value, rel=0.1)


def with_inputs(change):
    return md.Episodes._make(rows._replace(x=change(rows.x.copy())) for rows in table())


def test_a_model_that_never_adapts_has_memorised_whatever_gaps_its_inputs_have():
    def without_size(rows):
        x = rows.x * np.array([1, 1, 0])
        x[3, 2, 1] = np.nan
        return md.Rows(x, rows.y - 3 * rows.x[..., 2:])

    def train(tasks):
        serials = np.nanmax(tasks.query.x[..., 1], axis=1)
        levels = (tasks.query.y - pooled(tasks.query.x)).mean(1) * bool(np.ptp(serials))
        return lambda _, x: pooled(x) + levels[np.abs(serials - np.nanmax(x[:, 1])).argmin()]

    report = audit(train, md.Episodes._make(map(without_size, table())))
    assert (report.verdict, report.columns) == ("memorized", ["serial"])
    assert report.cost.low < 1 / 1.09 < report.cost.high  # Two levels' variance in place of one's.


def test_whole_numbers_are_columns_too():
    def train(tasks):
        predict = knowing_tasks(tasks._replace(query=tasks.query._replace(x=tasks.query.x / 1000)))
        return lambda support, x: predict(support._replace(x=support.x / 1000), x / 1000)

    assert audit(train, with_inputs(lambda x: (1000 * x).astype(int))).columns == ["serial"]


@given(st.integers(1, 30), st.integers(3, 9), st.integers(0, 100))
def test_folds_withhold_different_rows_and_never_a_tasks_last(rows, folds, seed):
    real = np.arange(rows) < np.random.default_rng(seed).integers(1, rows + 1, (20, 1))
    withheld = np.array(_withheld_rows(real, folds, KEY))
    assert len(np.unique(withheld.sum(-1))) == 1
    assert (withheld & real).sum(0).max() <= 1
    assert (real & ~withheld).any(-1).all()


def test_a_learner_and_its_function_get_one_audit():
    episodes = table(tasks=24)
    learner = md.learner(md.models.mlp(()), md.regression(), inner=md.InnerLoop(1, 0.05))
    state = md.init(learner, KEY, episodes)
    predict = jax.jit(lambda support, x: md.predict(learner, md.adapt(learner, state, support), x))
    of_learner, of_function = (
        audit(lambda _, model=model: model, episodes) for model in ((learner, state), predict)
    )
    np.testing.assert_allclose(of_learner.tasks, of_function.tasks, rtol=1e-4)


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (adapting, {"episodes": table(tasks=19)}, "19 tasks are too few"),
        (adapting, {"folds": 2}, "folds"),
        (adapting, {"cures": {"dropout": 0.1}}, "must be a function"),
        (lambda _: None, {}, "train returned a NoneType"),
        (adapting, {"episodes": jax.tree.map(lambda leaf: leaf[..., :1], table())}, "column_names"),
    ],
)
def test_a_slip_is_named(train, options, message):
    with pytest.raises(md.InputError, match=message):
        audit(train, **options)
