"""The paired audit of a fit, and the advice that follows from it."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import KEY, dataset_of, quick_fits
from hypothesis import given
from hypothesis import strategies as st

from experiments.datasets.planted import planted
from metadeconf import auto
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.selection.search import Search
from metadeconf.gp.likelihoods import Normal

OPTIONS = {"task": "task", "target": "y", "shots": 5, "verbose": False}


@given(st.integers(0, 100), st.booleans())
def test_a_fold_never_trains_on_its_withheld_rows_and_every_task_keeps_a_query(seed, ordered):
    random = np.random.default_rng(seed)
    tasks = np.repeat(np.arange(20), random.permutation(np.r_[4:23, 60]))
    table = pd.DataFrame({"task": tasks, "t": random.random(len(tasks))})
    table["y"] = random.normal(size=len(tasks))
    dataset = dataset_of(table, shots=3, order="t" if ordered else None)
    withheld = dataset.tasks.withheld
    for fold in range(4):
        fold_tasks = dataset.for_fold(fold).tasks
        support, query = fold_tasks.draw(np.ones(20, bool), KEY, 2000)
        drawn = np.unique(np.r_[support.x[support.mask], query.x[query.mask]])
        np.testing.assert_array_equal(drawn, np.flatnonzero(withheld != fold))
        assert support.mask.all() and query.mask.any(1).all()
        assert 0.06 < np.mean(withheld == fold) <= 0.1


def test_columns_that_are_left_out_reach_no_method_and_the_others_stay():
    table = planted("linear", "code", tasks=30, seed=0)
    table["town"], table["shop"] = (
        np.char.add("n", (table.index % count).astype(str)) for count in (13, 17)
    )
    names = ["code3", "town", "x0"]
    whole = dataset_of(table)
    reduced, among = whole.without_columns(names), whole.tasks.folds >= 0
    before, after = (
        Method("prior", likelihood=Normal()).training_set(dataset, among, 0).episodes(500).query.x
        for dataset in (whole, reduced)
    )
    varying = [np.ptp(x, axis=(0, 1)) > 0 for x in (before, after)]
    # The town also has two inputs for its levels' effects, and a code.
    assert varying[0].sum() - varying[1].sum() == len(whole.schema.inputs_of(names)) + 3
    # The shops' effects are estimated beside the other columns, and so move a little.
    np.testing.assert_allclose(after[..., varying[1]], before[..., varying[1]], atol=0.01)


@pytest.mark.slow
@quick_fits(audit=True, plots=True, all_folds=True, refit=False)
def test_plain_mamls_shortcut_is_named_priced_and_cured(optimising, tmp_path):
    table = planted("linear", "code", tasks=60, seed=0).rename(columns={"code0": "<b>"})
    options = OPTIONS | {"method": "maml", "steps": 400}
    results = auto.fit(table, workdir=tmp_path, **options)
    found = auto.audit(tmp_path)
    report, codes = found.report, set(table.columns) - {"task", "y", "x0", "x1", "x2"}
    assert found.verdict == "memorized"
    assert set(report.columns) <= codes and len(report.columns) >= 6
    assert [entry["column"] for entry in found.columns if entry["shortcut"]] == report.columns

    with quick_fits(all_folds=True):
        cured = auto.fit(table, ignore=report.columns, **options)
    errors = [fit.candidate("maml")["validation"]["mean"] for fit in (results, cured)]
    assert 0.2 < report.cost.low < errors[0] / errors[1] - 1 < report.cost.high
    assert "with --ignore: on held-out tasks, that lowered the error by" in found.advice[0]
    assert str(report.cost) in found.answers["Has it memorised?"]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "when it was held out" in page and "&lt;b&gt;" in page and "<b>" not in page


@quick_fits(audit=True, all_folds=True)
def test_skewed_labels_do_not_hide_the_gain_from_the_support_rows():
    random = np.random.default_rng(0)
    rates = np.repeat(random.lognormal(1, 2.5, 80), 12)
    table = pd.DataFrame({"task": np.arange(960) // 12, "x": random.random(960)})
    results = auto.fit(table.assign(y=random.poisson(rates)), method="mixed", **OPTIONS)
    assert results.audit().verdict == "adapts"


@quick_fits(audit=True, all_folds=True)
def test_a_small_table_is_told_how_many_tasks_a_verdict_takes():
    found = auto.fit(planted("linear", "code", 15, 0), method="support", **OPTIONS).audit()
    assert (found.verdict, found.report.tasks_needed) == ("inconclusive", 25)
    assert "about 25 tasks" in found.answers["Has it memorised?"]


def test_the_default_stores_a_reference_that_is_clearly_better_than_its_blend():
    table = planted("linear", "nothing", tasks=50, seed=0)

    def choose_badly(search, _, screening):
        search.likelihood = screening.shortlist[0]
        methods = [Method("mean"), Method("support")]
        search._try(methods, methods)
        return search._blend(search.candidates[:1])

    with mock.patch.object(Search, "choose", choose_badly):
        results = auto.fit(table[:2000], **OPTIONS)
    assert results.weights == {"support": 1}
    assert results.conclusion.startswith("It is a model of the support set alone")
    assert results.test.mean == pytest.approx(results.candidate("support")["test"]["mean"])
    assert "Prefer" not in str(results)
    support, query = (
        table[2000:][(table.index[2000:] % 50 < 5) == early] for early in (True, False)
    )
    predictions = results.predict(support=support, query=query.drop(columns="y"))
    assert np.square(predictions.prediction - query.y).mean() < 0.3 * query.y.var()
