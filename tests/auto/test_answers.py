"""Answers that must be right: possible, robust, honest about gaps, and explained."""

import dataclasses
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import quick_fits
from scipy import stats

import metadeconf as md
from metadeconf import auto
from metadeconf.auto.evaluation import held_out

SHOTS = 8
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::metadeconf.auto.DataWarning"),
]


def tasks(count, seed):
    random, task = np.random.default_rng(seed), np.arange(count).repeat(20)
    columns = {"x": random.normal(size=len(task)), "z": random.uniform(-1, 1, len(task))}
    level, noise = random.normal(size=count)[task], random.normal(size=len(task))
    return pd.DataFrame({"task": task, **columns}), level, noise, random


def lines(count, seed):
    """The `dose` is constant within a task, and too weak for a few tasks to show its effect."""
    table, level, noise, random = tasks(count, seed)
    table["dose"] = random.uniform(3, 6, count)[table.task]
    return table.assign(y=5 * level + 4 * table.x + 10 * table.z + table.dose / 3 + noise)


def visits(count, seed):
    table, level, _, random = tasks(count, seed)
    table["kind"] = [f"k{task % 3}" for task in table.task]
    rate = np.exp(table.task % 3 * 1.5 - 1 + 0.5 * table.x + 0.3 * level)
    return table.assign(y=random.poisson(rate), rate=rate)


def fit(table, audit=False, plots=False, **options):
    roles = {"task": "task", "target": "y", "shots": SHOTS, "method": "prior", "steps": 100}
    with quick_fits(audit=audit, plots=plots):
        return auto.fit(table, verbose=False, **roles | options)


def halves(table):
    early = table.index % 20 < SHOTS
    return table[early], table[~early]


def scores(predictions):
    covered = predictions.y.between(predictions.prediction_low, predictions.prediction_high).mean()
    return np.sqrt(np.square(predictions.prediction - predictions.y).mean()), covered


SUPPORT, QUERY = halves(lines(20, 1))


@pytest.fixture(scope="module")
def of_lines():
    table = lines(40, 0)
    table.loc[7, "y"] = 5000  # A slip in training must do no harm either.
    return fit(table, method="stacked+shrink", plots=True)


@pytest.fixture(scope="module")
def of_visits():
    return fit(visits(60, 0), ignore="rate")


def test_ordinary_tasks_get_no_warning_and_the_noise_as_their_error(of_lines):
    with warnings.catch_warnings(action="error"):
        error, covered = scores(of_lines.predict(support=SUPPORT, query=QUERY))
    assert error < 1.25
    assert covered > 0.9


def test_a_wild_label_is_named_and_changes_little(of_lines):
    slipped = SUPPORT.assign(y=SUPPORT.y + 100 * (SUPPORT.index % 20 == 3))
    with pytest.warns(auto.DataWarning, match="20 rows whose label is far .* first at row 3,"):
        error, covered = scores(of_lines.predict(support=slipped, query=QUERY))
    assert error < 1.3
    assert covered > 0.9


def test_a_task_on_another_scale_gets_wide_intervals_and_a_warning(of_lines):
    support, query = (rows.assign(y=1000 * rows.y) for rows in (SUPPORT, QUERY))
    with pytest.warns(auto.DataWarning, match="20 tasks whose labels are on another scale"):
        assert scores(of_lines.predict(support=support, query=query))[1] > 0.88


def test_an_empty_input_adds_its_own_spread_to_the_interval(of_lines):
    predictions = of_lines.predict(support=SUPPORT, query=QUERY.assign(z=np.nan))
    width = (predictions.prediction_high - predictions.prediction_low).mean()
    assert width == pytest.approx(2 * 1.96 * np.sqrt(100 / 3 + 1), rel=0.2)
    assert scores(predictions)[1] > 0.9


def test_an_input_far_beyond_its_range_widens_the_interval_to_hold_a_level_effect(of_lines):
    with pytest.warns(auto.DataWarning, match="far beyond those in training.*column 'z'"):
        assert scores(of_lines.predict(support=SUPPORT, query=QUERY.assign(z=QUERY.z + 4)))[1] > 0.9


def test_an_idle_input_is_shrunk_or_kept_and_a_dropped_one_is_named(of_lines):
    assert [entry["column"] for entry in of_lines.identifying if not entry["informative"]] == [
        "dose"
    ]
    low, high = (of_lines.predict(query=QUERY.assign(dose=dose)).prediction for dose in (3, 6))
    assert 0 < np.abs(high - low).mean() < 3
    assert of_lines.unused == []
    dropping = fit(lines(40, 0), method="mixed+drop", audit=True)
    assert "It does not use 'dose'" in " ".join(str(dropping).split())
    assert fit(lines(40, 0), method="mixed+drop", keep="dose").unused == []


def test_the_effects_add_up_and_are_those_of_the_line(of_lines):
    predictions = of_lines.predict(support=SUPPORT, query=QUERY, explain=True)
    np.testing.assert_allclose(
        predictions.filter(like="effect_").sum(axis=1), predictions.prediction
    )
    for name, slope in (("x", 4), ("z", 10)):
        assert stats.linregress(
            predictions[name], predictions[f"effect_{name}"]
        ).slope == pytest.approx(slope, rel=0.2)
    curve = of_lines.plots["effects"]["z"]
    assert stats.linregress(curve["values"], curve["predictions"]).slope == pytest.approx(
        10, rel=0.1
    )


def test_the_headline_is_of_all_held_out_tasks_and_its_interval_suits_it(of_visits):
    score, coverage = of_visits.held_out["score"], of_visits.held_out["coverage"]
    assert score["tasks"] == 60 > of_visits.test.tasks
    assert 0 < score["low"] < score["mean"] < score["high"]
    assert coverage["low"] < coverage["mean"] < coverage["high"] <= 1
    assert held_out._share(np.ones(2), 50)["low"] == pytest.approx(0.342, abs=1e-3)
    assert held_out._positive(np.array([1.0, 1, 1, 1000]))["low"] > 0


def test_counts_get_whole_quantiles_and_about_their_true_log_score(of_visits):
    support, query = halves(visits(40, 1))
    predictions = of_visits.predict(support=support, query=query, quantiles=[0.1, 0.5])
    ends = predictions[
        ["prediction_low", "quantile_0.1", "quantile_0.5", "prediction_high"]
    ].to_numpy()
    assert of_visits.likelihood == "count"
    assert (ends % 1 == 0).all()
    assert (np.diff(ends, prepend=0) >= 0).all()
    assert scores(predictions)[1] > 0.93
    best = stats.poisson.logpmf(query.y, query.rate).mean()
    assert best - 0.12 < of_visits.log_score(support=support, query=query).mean() < best


def test_without_support_rows_the_inputs_decide(of_visits):
    by_kind = of_visits.predict(query=visits(60, 1)).groupby("kind")
    np.testing.assert_allclose(by_kind.prediction.mean(), by_kind.rate.mean(), rtol=0.3)


def test_without_support_rows_an_empty_input_is_no_effect_of_the_support_set(of_visits):
    predictions = of_visits.predict(query=visits(1, 1).assign(x=np.nan), explain=True)
    np.testing.assert_allclose(predictions.effect_support, 0, atol=1e-6)


def test_a_fraction_is_no_count(of_visits):
    support, query = halves(visits(1, 1))
    with pytest.warns(auto.DataWarning, match="outside the range of the count"):
        of_visits.predict(support=support.assign(y=support.y + 0.5), query=query)


def test_under_a_logarithm_the_mean_stays_within_its_interval_whatever_the_support_set():
    table = lines(30, 0)
    results = fit(table.assign(y=np.exp(table.y / 8)), likelihood="positive")
    labels = [[10.0**power] for power in range(8)] + [[0, 5], [0, 0, 0, 5, 6, 7]]
    support = pd.DataFrame({"task": range(10), "x": 0, "z": 0, "dose": 4, "y": labels}).explode("y")
    query = support.drop(columns="y").drop_duplicates()
    predictions = results.predict(support=support, query=query, quantiles=[0.005, 0.995])
    assert predictions.prediction.between(
        predictions["quantile_0.005"], predictions["quantile_0.995"]
    ).all()


def test_a_new_level_widens_the_interval_and_a_late_start_does_not():
    def sales(count, seed):
        table, level, noise, random = tasks(count, seed)
        product = random.integers(30, size=len(table))
        effects = np.random.default_rng(9).normal(size=30)
        table = table.assign(day=table.index % 20, product=[f"p{number}" for number in product])
        return table.assign(y=level + effects[product] + noise / 3)

    results = fit(sales(40, 0), method="mixed", order="day")
    support, _ = halves(sales(40, 1))
    query = halves(sales(40, 1))[1].assign(product="new")
    predictions = results.predict(support=support, query=query, quantiles=[0.025, 0.975])
    assert (
        0.9
        < predictions.y.between(predictions["quantile_0.025"], predictions["quantile_0.975"]).mean()
        < 0.995
    )
    soon, late = (
        results.predict(query=query.assign(day=day), quantiles=0.975)["quantile_0.975"]
        for day in (19, 400)
    )
    np.testing.assert_allclose(soon, late, atol=1e-3)


def test_an_impossible_label_goes_to_a_model_that_allows_it(of_visits):
    support, query = halves(visits(2, 1))
    support = support.assign(y=support.y.where(support.task == 1, -3))
    with pytest.warns(auto.DataWarning, match="1 task with a label outside the range of the count"):
        predictions = of_visits.predict(support=support, query=query).groupby("task")
    assert predictions.prediction.mean()[0] < 0 <= predictions.prediction_low.min()[1]


def test_bounds_are_censored_and_weights_count():
    table, level, noise, _ = tasks(40, 0)
    true, heavy = 2 * table.x + level + noise / 5, table.index % 2 == 0
    table["y"] = np.where(true > 1, ">1", true.round(3).astype(str))
    results = fit(table.assign(w=np.where(heavy, 50, 1)), weight="w", steps=400)
    query = pd.DataFrame({"x": [0.0, -1, 1], "z": 0})
    support = table[:SHOTS].drop(columns="task")
    rise = results.predict(support=support, query=query).prediction.diff()[2]
    assert rise == pytest.approx(4, abs=0.6)  # Nearly all of this support set is the bound.
    pair = pd.DataFrame({"x": 0.0, "z": 0, "y": [-0.2, 0.2], "w": [50, 0.5]})
    assert results.predict(support=pair, query=query).prediction[0] == pytest.approx(-0.2, abs=0.08)
    with pytest.raises(md.InputError, match="no model of labels that are bounds"):
        fit(table, method="maml")


@quick_fits(references=True)
def test_a_weight_of_three_is_three_rows_in_the_estimator():
    table = lines(12, 0)
    x, weights = table[["x", "z"]], 1 + 2 * (table.index % 2)
    model = auto.FewShotRegressor(SHOTS, method="mean").fit(x, table.y, table.task, weights)
    predictions = model.predict(x[:1], support=(x[:2], [0, 4], None, [1, 3]))
    assert predictions[0] == pytest.approx(3, abs=1e-4)
    low, high = model.predict_quantiles(x[:1], [0.2, 0.8], support=(x[:2], [3, 3]))[0]
    assert low < 3 < high


def test_a_likelihood_from_outside_the_package_is_fitted_and_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(md.likelihoods.Likelihood, "kinds", dict(md.likelihoods.Likelihood.kinds))

    @dataclasses.dataclass(frozen=True)
    class Loss(md.likelihoods.Likelihood):
        name, highest = "loss", 0.0

        def warp(self, y):
            return -md.likelihoods.namespace(y).log(1e-9 - y)

        def unwarp(self, warped):
            return 1e-9 - md.likelihoods.namespace(warped).exp(-warped)

    table = lines(30, 0)
    table["y"] = -np.exp(table.y / 5)
    fit(table, method="mixed", likelihood="loss", workdir=tmp_path)
    predictions = auto.predict(
        tmp_path, support=table[:SHOTS], query=table[SHOTS:20], quantiles=0.999
    )
    assert (predictions["quantile_0.999"] < 0).all()
    assert (
        np.abs(np.log(predictions.prediction / predictions.y)).mean() < 0.3
    )  # The noise alone gives 0.16.
