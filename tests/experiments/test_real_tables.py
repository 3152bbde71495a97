"""The grouped tables, their scores, the rivals, and the command that compares them with `fit`."""

import dataclasses
import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import mean_tweedie_deviance

from experiments.datasets.grouped_tables import END_LEVELS, grouped_tables
from experiments.real_tables import command as real_tables
from experiments.real_tables.rivals import chronos_series, forecasts, points, support_trees
from experiments.real_tables.rivals.random_effects import Latent
from metadeconf.base.errors import InputError

POWERS = {"number": 0, "count": 1, "nonnegative": 1.5, "positive": 2}


def written(folder, kind="count"):
    """Writes and reads a table of 60 shops of 8 to 10 weeks each, of which 20 are new."""
    random = np.random.default_rng(0)
    pairs = [(shop, week) for shop in range(60) for week in range(8 + shop % 3)]
    rows = pd.DataFrame(pairs, columns=["shop", "week"])
    rows["town"] = "t" + (rows.shop % 7).astype(str)
    rows["price"] = random.lognormal(0, 0.7, len(rows))
    rate = random.lognormal(2, 0.8, 60)[rows.shop] / np.sqrt(rows.price)
    rows["sales"] = random.poisson(rate) + (kind == "positive")
    rows["part"] = np.select([rows.shop < 40, rows.week < 4], ["train", "support"], "query")
    rows.sample(frac=1, random_state=0).to_csv(folder / "shops.csv.gz", index=False)
    roles = {"task": "shop", "target": "sales", "order": "week", "shots": 4}
    roles |= {"kind": kind, "groupings": ["town"]} if kind else {"objective": "regression"}
    (folder / "tables.json").write_text(json.dumps({"shops": roles}))
    return grouped_tables(folder)["shops"]


def mean_by_loop(table, score):
    """Averages `score(label, place)` within each new task, and then over the tasks."""
    by_task = {}
    for place, row in enumerate(table.query.itertuples()):
        by_task.setdefault(row.shop, []).append(score(row.sales, place))
    return np.mean([np.mean(scores) for scores in by_task.values()])


@pytest.mark.parametrize("kind", POWERS)
def test_the_scores_match_plain_loops(kind, tmp_path):
    table = written(tmp_path, kind)
    means = np.random.default_rng(1).normal(6, 6, len(table.query))
    low, high = means - 3, means + 4

    def deviance(label, place):
        least = -np.inf if kind == "number" else table.train.sales.mean() / 100
        return mean_tweedie_deviance([label], [max(means[place], least)], power=POWERS[kind])

    def winkler(label, place):
        values = label, low[place], high[place]
        y, start, end = values if kind == "number" else (np.log1p(max(x, 0)) for x in values)
        return end - start + 40 * max(start - y, y - end, 0)

    assert table.error(means) == pytest.approx(mean_by_loop(table, deviance))
    assert table.interval_score(low, high) == pytest.approx(mean_by_loop(table, winkler))
    shares = table.interval_shares(low, high)
    assert shares["below"] == pytest.approx(mean_by_loop(table, lambda y, place: y < low[place]))
    assert sum(shares.values()) == pytest.approx(1)
    assert table.impossible(np.array([0, -1]), np.array([np.nan])) == (1 if kind == "number" else 2)
    assert table.roles["objective"] == ("regression" if kind == "number" else None)


def test_an_unknown_kind_of_label_is_refused(tmp_path):
    with pytest.raises(InputError, match="kind of label"):
        written(tmp_path, "counts")


@pytest.mark.parametrize("kind", POWERS)
@pytest.mark.parametrize("name", ["mixed model", "GPBoost", "LightGBM"])
def test_a_rival_learns_from_the_support_rows_and_never_from_the_query(name, kind, tmp_path):
    if name != "LightGBM":
        pytest.importorskip("gpboost", reason='needs pip install ".[peers]"')
    table, rival = written(tmp_path, kind), forecasts.FORECAST_RIVALS[name]
    with mock.patch.multiple(forecasts, _DEPTHS=[2], _GPBOOST_RATES=[0.1], _ROUNDS=[30]):
        predicted, unaided = rival(table), rival(table.without_support())
        blind = rival(dataclasses.replace(table, query=table.query.assign(sales=1)))
    assert table.error(predicted.mean) < 0.7 * table.error(unaided.mean)
    assert table.interval_shares(*predicted.ends)["coverage"] > 0.8
    assert table.impossible(*predicted, *unaided) == 0
    np.testing.assert_allclose(blind, predicted, rtol=1e-6)


def test_the_point_rivals_beat_the_known_mean(tmp_path):
    pytest.importorskip("gpboost", reason='needs pip install ".[peers]"')
    table = written(tmp_path, kind=None)
    with mock.patch.object(points, "_ROUNDS", (20,)):
        scores = real_tables.study_point_rivals(table)
    assert list(scores) == list(points.POINT_RIVALS)
    assert scores["mixed model"] < table.error(table.train.sales.mean())


def test_the_trees_see_summaries_of_a_row_s_own_support_labels(tmp_path):
    table = written(tmp_path)
    _, labels, new = support_trees.examples(table)
    assert labels.tolist() == table.train.sales[table.train.week >= 4].tolist()
    for shop, features in zip(table.query.shop, new.to_numpy(), strict=True):
        y = table.support[table.support.shop == shop].sort_values("week").sales
        expected = [y.mean(), y.median(), y.std(), y.min(), y.max(), y.iloc[-1]]
        assert list(features[-6:]) == pytest.approx(expected)


def test_the_mean_and_the_interval_are_tuned_apart_on_known_tasks(tmp_path):
    table = written(tmp_path)

    def forecast(split, bias, width):
        y = split.labels(split.query)
        return forecasts.Forecast(y + bias, y, y + width)

    predicted = forecasts.tuned(table, forecast, [(1, 9), (5, 2)])
    np.testing.assert_array_equal(predicted, forecast(table, 1, 2))


def test_forecasts_match_their_distributions():
    counts = forecasts.count_forecast(Latent(np.log([50.0]), np.zeros(1), shape=5))
    amounts = forecasts.normal_forecast(np.array([3.0]), np.array([0.25]), shift=1)
    references = stats.nbinom(5, 5 / 55), stats.lognorm(0.5, -1, np.exp(3))
    for predicted, truth, tolerance in zip((counts, amounts), references, (0.1, 1e-9), strict=True):
        np.testing.assert_allclose(
            np.ravel(predicted), [truth.mean(), *truth.ppf(END_LEVELS)], tolerance
        )


def test_chronos_forecasts_return_to_their_own_rows(tmp_path):
    def predict(series, prediction_length):
        """Continues each series with its last label, plus the step and the quantile's level."""
        assert all(list(task["future_covariates"]) == ["price"] for task in series)
        offsets = levels[:, None] + np.arange(prediction_length)
        return [[mock.Mock(numpy=(task["target"][-1] + offsets).copy)] for task in series]

    table, levels = written(tmp_path), np.array([0.01, 0.25, 0.5, 0.75, 0.99])
    pipeline = SimpleNamespace(quantiles=levels, predict=predict)
    with mock.patch.object(chronos_series, "_pipeline", return_value=pipeline):
        predicted = forecasts.chronos_2(table)
    expected = points.last_value(table) + table.query.week.to_numpy() - 4
    np.testing.assert_allclose(predicted, np.add.outer([0.5, *END_LEVELS], expected))
    assert forecasts.chronos_2(table.without_support()) is None


def test_the_fit_study_predicts_with_and_without_support_rows(tmp_path):
    table = written(tmp_path)
    y = table.labels(table.query)

    def predict(*, query, support=None):
        assert "sales" not in query
        predicted = np.full(len(y), -1) if support is None else y
        return query.assign(prediction=predicted, prediction_low=y + 1, prediction_high=y + 2)

    results = SimpleNamespace(
        predict=predict, weights={}, likelihood="count", method="blend", audits={}
    )
    with mock.patch.object(real_tables.auto, "fit", return_value=results):
        record = real_tables.study_fit(table, tmp_path / "fit")
    assert record["fit"] == table.error(y)
    assert record["fit, no support"] == table.error(np.zeros(len(y)))
    assert record["fit, interval"] == table.interval_score(y + 1, y + 2)
    assert [record[name] for name in ("coverage", "below", "above")] == [0, 1, 0]
    assert (record["impossible"], record["likelihood"]) == (len(y), "count")


def test_the_summary_divides_by_each_table_s_best_rival():
    first = {"GPBoost": 4, "LightGBM": 2, "fit": 1, "GPBoost, interval": 1, "fit, interval": None}
    second = {"GPBoost": 1, "Chronos-2": 3, "fit": 8, "GPBoost, interval": 1, "fit, interval": 1}
    text = real_tables.summary({"first": first, "second": second})
    assert "geometric mean 2.000; worst 8.000, on second" in text
    assert "geometric mean inf; worst inf, on first" in text


def test_each_split_has_its_own_records_and_a_missing_rival_is_tried_again(tmp_path, capsys):
    def constant(table):
        return forecasts.Forecast(*np.ones((3, len(table.query))))

    table = written(tmp_path)
    present = mock.Mock(side_effect=constant)
    missing = mock.Mock(side_effect=chronos_series.UnavailableError("No weights."))
    arguments = [f"--data_dir={tmp_path}", f"--workdir={tmp_path / 'runs'}", "--studies=rivals"]
    rivals = {"LightGBM": present, "Chronos-2": missing}
    with mock.patch.dict(real_tables.FORECAST_RIVALS, rivals, clear=True):
        for name, split in [("test", table), ("validation", table.for_validation())] * 2:
            real_tables.main([*arguments, f"--split={name}"])
            printed = capsys.readouterr()
            assert f"{split.error(np.ones(len(split.query))):.4g}" in printed.out
            assert "Skipped shops-rivals-Chronos-2" in printed.err
    # The present rival runs twice on each split, with support rows and without them.
    assert (present.call_count, missing.call_count) == (4, 4)
