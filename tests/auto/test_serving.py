"""A stored fit in a service: without JAX, from threads and forked workers, at any size."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import dataset_of, quick_fits
from shortcut_table import KNOWN, QUERY, SUPPORT

from metadeconf import auto
from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors import ensembles, network_runs, network_training
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.predictors.prior import ServedPrior
from metadeconf.base.codec import find_all
from metadeconf.gp.likelihoods import Normal

pytestmark = pytest.mark.filterwarnings("ignore::metadeconf.auto.DataWarning")
ROLES = {"task": "task", "target": "y", "steps": 20, "verbose": False}
INPUTS = ["task", "x0", "x1", "x2"]


def stored(folder, method):
    with quick_fits():
        auto.fit(KNOWN[[*INPUTS, "y"]][:1000], workdir=folder / "fit", method=method, **ROLES)
    SUPPORT.to_csv(folder / "support.csv", index=False)
    QUERY.to_csv(folder / "query.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def boosted(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("boosted"), "boosted")


@pytest.fixture(scope="module")
def maml(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("maml"), "maml")


def output_of(script, folder):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_every_stored_class_is_known_before_jax_is_imported(tmp_path):
    script = """
        import sys
        from metadeconf import auto
        from metadeconf.base.codec import _CLASSES
        known, loaded = set(_CLASSES), "jax" in sys.modules
        auto.fit
        print(loaded, set(_CLASSES) - known, "jax" in sys.modules)
    """
    assert output_of(script, tmp_path) == "False set() True"


FORKING = """
    import multiprocessing, sys
    from metadeconf import auto
    def total(results=None):
        try:
            results = results or auto.load("fit")
            return results.predict(support="support.csv", query="query.csv").prediction.sum()
        except ValueError as error:
            return str(error)
    def forked():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply_async(total).get(100)
    results = auto.load("fit")
    before, parent, after = forked(), total(results), forked()
    print(results.needs_jax, "jax" in sys.modules, before == parent, after == parent or after)
"""


@pytest.mark.slow
def test_a_prior_with_trees_predicts_without_jax_and_in_forked_workers(boosted):
    assert output_of(FORKING, boosted) == "False False True True"
    script = """
        import sys
        from metadeconf.cli import main
        sys.argv[1:] = "predict fit --support=support.csv --query=query.csv --out=out.csv".split()
        main()
        print("jax" in sys.modules)
    """
    assert output_of(script, boosted).endswith("False")


@pytest.mark.slow
def test_a_network_predicts_in_a_worker_forked_in_time_and_never_hangs_in_a_later_one(maml):
    assert output_of(FORKING, maml).startswith("True True True This process was forked after")


@pytest.mark.slow
def test_threads_get_the_answers_of_one_call(boosted):
    results = auto.load(boosted / "fit")
    tasks = [rows for _, rows in QUERY.groupby("task")] * 4
    with ThreadPoolExecutor(8) as pool:
        threaded = pd.concat(
            pool.map(lambda rows: results.predict(support=SUPPORT, query=rows), tasks)
        )
    whole = auto.load(boosted / "fit").predict(support=SUPPORT, query=QUERY)
    pd.testing.assert_frame_equal(threaded, whole.loc[threaded.index], rtol=1e-7)


@pytest.mark.slow
def test_small_tasks_are_not_padded_to_a_large_one(boosted, monkeypatch):
    shapes, predict = [], ensembles.Blend.predict

    def noted(blend, episodes):
        shapes.append((*episodes.support.mask.shape, episodes.query.mask.shape[1]))
        return predict(blend, episodes)

    monkeypatch.setattr(ensembles.Blend, "predict", noted)
    small, large = QUERY[:30].assign(task=range(30)), QUERY.assign(task=99)
    auto.load(boosted / "fit").predict(
        support=SUPPORT.assign(task=99), query=pd.concat([small, large])
    )
    assert sorted(shapes) == [(1, len(SUPPORT), len(QUERY)), (30, 1, 1)]


@pytest.mark.slow
def test_an_ensemble_in_one_pass_is_the_average_of_its_members(boosted):
    model = auto.load(boosted / "fit")._model
    prior, *_ = find_all(model.predictor, ServedPrior)
    members = list(map(prior.member, range(2)))
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 3, 7, prior.visible + 1)), random.normal(size=(2, 3, 7, 1))
    episodes = Episodes._make(Rows(*half, np.ones((3, 7), bool)) for half in zip(x, y, strict=True))
    joint, looped = (
        predictor.predict(episodes) for predictor in (prior, ensembles.Ensemble(members))
    )
    for field in ("weights", "means", "variances"):
        np.testing.assert_allclose(getattr(joint, field), getattr(looped, field), rtol=1e-7)
    assert not np.allclose(joint.mean(), members[0].predict(episodes).mean())


@pytest.mark.slow
def test_a_network_compiles_few_programs_for_many_sizes(maml, monkeypatch):
    shapes, run = set(), network_runs.run_compiled

    def noted(function, settings, weights, episodes):
        shapes.add(tuple(rows.x.shape[:2] for rows in episodes))
        return run(function, settings, weights, episodes)

    monkeypatch.setattr(network_runs, "run_compiled", noted)
    results = auto.load(maml / "fit")
    support, query = (rows.drop(columns="task") for rows in (SUPPORT, QUERY))
    for size in range(1, 33):
        results.predict(support=support[:size], query=query[: 33 - size])
    assert len(shapes) == 3


@pytest.mark.slow
def test_numpy_serves_a_mixture_as_jax_does(monkeypatch):
    dataset = dataset_of(KNOWN[[*INPUTS, "y"]][:500].assign(w=KNOWN.x0.abs()), weight="w")
    method = Method("mixture", likelihood=Normal().fitted(KNOWN.y.to_numpy()))
    training = method.training_set(dataset, dataset.tasks.folds >= 0, 0)
    episodes = training.episodes(200).with_last_rows(np.array([7]))
    served = next(method.family.train(training, [])).predictor
    monkeypatch.setattr(network_training, "Mixture", type(None))
    network = next(method.family.train(training, [])).predictor
    assert (type(served).__name__, type(network).__name__) == ("ServedMixture", "Network")
    for field in ("means", "variances"):
        actual, expected = (
            getattr(predictor.predict(episodes), field) for predictor in (served, network)
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_queries_in_pieces_get_the_same_predictions(boosted, monkeypatch):
    results = auto.load(boosted / "fit")
    whole = results.predict(support=SUPPORT, query=QUERY)
    monkeypatch.setattr("metadeconf.auto.predictors.prior._PAIRS_AT_ONCE", 30)
    pd.testing.assert_frame_equal(results.predict(support=SUPPORT, query=QUERY), whole)
    points = results.predict(support=SUPPORT, query=QUERY, intervals=False)
    pd.testing.assert_frame_equal(points, whole.drop(columns=["prediction_low", "prediction_high"]))
