"""Times, rare classes, ratings and several targets, from `fit` to `predict`."""

import numpy as np
import pandas as pd
import pytest
from helpers import quick_fits
from scipy import special
from sklearn.metrics import log_loss, roc_auc_score

import metadeconf as md
from metadeconf import auto

ROWS, SHOTS = 24, 6
ROLES = {"task": "task", "target": "y", "shots": SHOTS}

pytestmark = [
    pytest.mark.filterwarnings("ignore::metadeconf.auto.DataWarning"),
    pytest.mark.slow,
]


def tasks_of(label, count, seed):
    """`label` maps an input, a task's own number and noise, all standard normal, to columns."""
    random = np.random.default_rng(seed)
    x, noise = random.normal(size=(2, count * ROWS))
    task_effect = random.normal(size=count).repeat(ROWS)
    return pd.DataFrame(
        {"task": np.arange(count).repeat(ROWS), "x": x, **label(x, task_effect, noise)}
    )


def halves(table):
    early = table.index % ROWS < SHOTS
    return table[early], table[~early]


def predicted(results, table, without=()):
    support, query = halves(table)
    return results.predict(support=support, query=query.drop(columns=list(without)))


def error(predictions, column="prediction"):
    return np.square(predictions[column] - predictions.y).mean()


def coverage(predictions):
    return predictions.y.between(predictions.prediction_low, predictions.prediction_high).mean()


def drifting(count, seed, later=0, restarts=True):
    """y = slope × days. The days count from the task's own start, or else from 1 January."""

    def label(x, task_effect, noise):
        days = np.random.default_rng(seed).integers(90, size=len(x))
        dates = pd.Timestamp(2024, 1, 1) + pd.to_timedelta(days + later, "D")
        return {
            "date": dates.strftime("%Y-%m-%d"),
            "y": task_effect * (days + later * (not restarts)) + noise,
        }

    return tasks_of(label, count, seed).drop(columns="x")


@pytest.fixture(scope="module")
def dated():
    with quick_fits():
        return auto.fit(drifting(60, 0), method="prior", steps=150, **ROLES)


@pytest.mark.parametrize("restarts", [True, False])
@pytest.mark.parametrize("later", [30, 180, 2000, -400])
def test_tasks_of_other_dates_are_predicted_about_as_well(dated, later, restarts):
    predictions = predicted(dated, drifting(40, 1, later, restarts))
    assert error(predictions) < 10  # The noise gives 1. Always moving a task would give up to 460.
    assert coverage(predictions) > 0.9


def test_a_query_far_from_its_support_set_gets_an_interval_that_holds_it(dated):
    support, _ = halves(drifting(40, 1))
    _, query = halves(drifting(40, 1, later=700, restarts=False))
    with pytest.warns(
        auto.DataWarning, match="far beyond those in training, whose interval is wid"
    ):
        predictions = dated.predict(support=support, query=query)
    assert coverage(predictions) > 0.9


@quick_fits()
def test_the_order_is_an_input_and_may_be_left_out_of_the_query():
    def growing(count, seed):
        table = tasks_of(
            lambda x, task_effect, noise: {"y": task_effect + 0.3 * noise}, count, seed
        )
        return table.assign(t=table.index % ROWS, y=table.y + table.index % ROWS / 2)

    results, new = (
        auto.fit(growing(40, 0), order="t", method="stacked", steps=100, **ROLES),
        growing(30, 1),
    )
    predictions, (support, query) = predicted(results, new), halves(new)
    assert error(predictions) < 0.2
    pd.testing.assert_frame_equal(results.predict(support=support[::-1], query=query), predictions)
    with pytest.warns(auto.DataWarning, match="no column 't', so its times are unknown"):
        untimed = predicted(results, new, without=["t"])
    neither = predicted(results, new.drop(columns="t"))
    for predictions in (untimed, neither):
        # The best constant for a task misses by the variance of its 18 later times, halved.
        assert error(predictions) == pytest.approx(np.var(np.arange(18) / 2), rel=0.1)
        assert coverage(predictions) > 0.93


@pytest.mark.parametrize("method", ["protonet", "stacked"])
@quick_fits(audit=True)
def test_rare_classes_get_probabilities_that_beat_the_base_rate(method):
    def rare(x, task_effect, noise):
        return {"y": np.where(1.5 * x + task_effect / 2 + 1.7 * noise > 3, "yes", "no")}

    results = auto.fit(tasks_of(rare, 80, 0), method=method, steps=60, **ROLES)
    predictions = predicted(results, tasks_of(rare, 200, 1))
    positive, chance = predictions.y == "yes", predictions.probability_yes
    assert chance[positive].min() > 1e-3
    assert log_loss(positive, chance) < log_loss(
        positive, np.full(len(predictions), positive.mean())
    )
    assert results.scores["auc"] == pytest.approx(roc_auc_score(positive, chance), abs=0.12)
    assert "AUC" in str(results)
    support, query = halves(tasks_of(rare, 200, 1))
    reversed_rows = results.predict(support=support[::-1], query=query).probability_yes
    assert np.isclose(reversed_rows, chance, atol=1e-4).mean() > 0.999


@quick_fits()
def test_ratings_get_an_expected_value_and_a_new_rating_counts_as_a_number():
    def rated(x, task_effect, noise):
        return {"y": np.clip(3 + x + task_effect + noise / 3, 1, 5).round().astype(int)}

    results, new = (
        auto.fit(tasks_of(rated, 60, 0), method="mixed+ordered", **ROLES),
        tasks_of(rated, 60, 1),
    )
    predictions = predicted(results, new)
    np.testing.assert_allclose(
        predictions.expected_value, predictions.filter(like="probability_") @ np.arange(1, 6)
    )
    assert error(predictions, "expected_value") < 0.3
    assert (predictions.prediction == predictions.y).mean() > 0.65
    support, query = halves(new[:ROWS])
    with pytest.warns(auto.DataWarning, match="1 row with .* far from them, not used"):
        coded = results.predict(support=support.assign(y=[99, *support.y[1:]]), query=query)
    pd.testing.assert_frame_equal(coded, results.predict(support=support[1:], query=query))
    with pytest.warns(auto.DataWarning, match="6 rows with a label that is none of"):
        higher = results.predict(support=support.assign(y=6), query=query)
    assert (
        higher.expected_value
        > results.predict(support=support.assign(y=5), query=query).expected_value
    ).all()


@quick_fits(all_folds=True)  # With two folds, training stops too early.
def test_several_targets_share_what_a_support_set_says(optimising):
    def both(x, task_effect, noise):
        return {
            "y": task_effect * x + noise / 10,
            "z, in kg": 500 - 100 * task_effect * x + 10 * noise[::-1],
        }

    table, new = tasks_of(both, 60, 0), tasks_of(both, 30, 1)
    table.loc[table.index % 3 == 0, "y"] = np.nan
    results = auto.fit(table, method="prior", steps=300, **ROLES | {"target": ["y", "z, in kg"]})
    assert results.targets["z, in kg"]["test"]["mean"] == pytest.approx(130, rel=0.5)
    support, query = halves(new)
    predictions = results.predict(support=support.drop(columns="y"), query=query)
    assert error(predictions, "prediction_y") < 0.1 * new.y.var()
    assert (
        predictions["z, in kg"]
        .between(predictions["prediction_z, in kg_low"], predictions["prediction_z, in kg_high"])
        .mean()
        > 0.85
    )


@quick_fits()
def test_a_reference_treats_each_of_several_targets_on_its_own():
    table = tasks_of(
        lambda x, task_effect, noise: {"a": task_effect + noise, "b": special.expit(x)}, 12, 0
    )
    support, query = halves(table[:ROWS])
    options = {"task": "task", "method": "support", "shots": SHOTS}
    together = auto.fit(table, target="a, b", **options).predict(support=support, query=query)
    alone = auto.fit(table, target="b", ignore="a", **options).predict(support=support, query=query)
    np.testing.assert_allclose(together.prediction_b, alone.prediction, atol=1e-5)
    with pytest.raises(md.InputError, match="must all be numbers"):
        auto.fit(table, target="a,b", objective="classification", **options)


@pytest.mark.parametrize("method", ["trees", "mixed"])
@quick_fits(audit=True, plots=True)
def test_a_target_that_one_task_has_is_fitted_and_the_account_says_what_it_cannot(method):
    table = tasks_of(lambda x, task_effect, noise: {"y": task_effect + x, "z": x + noise}, 10, 0)
    results = auto.fit(
        table.assign(z=table.z.where(table.task == 0)), method=method, **ROLES | {"target": "y,z"}
    )
    text = " ".join(str(results).split())
    assert "No test task has a label for 'z'" in text
    assert "The audit cannot tell. It would take about 25 tasks" in text
    assert not any(words in text for words in ("nan", "Clearly better", "not used", "simpler"))
