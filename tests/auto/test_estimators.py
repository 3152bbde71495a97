"""The estimators, as scikit-learn's own tools use them."""

import pickle

import chex
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import quick_fits
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import metadeconf as md
from metadeconf import auto

RANDOM = np.random.default_rng(0)
SITES, X = np.arange(600) // 20, RANDOM.normal(5, 3, (600, 2))
Y = X[:, 0] + 5 * RANDOM.normal(size=30)[SITES] + RANDOM.normal(0, 0.3, 600)
KNOWN = SITES < 24
SUPPORT, QUERY = ~KNOWN & (np.arange(600) % 20 < 5), ~KNOWN & (np.arange(600) % 20 >= 5)
NEW = {"groups": SITES[QUERY], "support": (X[SUPPORT], Y[SUPPORT], SITES[SUPPORT])}


@pytest.fixture(scope="module")
def regressor():
    return auto.FewShotRegressor(shots=5, method="mixed").fit(
        X[KNOWN], Y[KNOWN], groups=SITES[KNOWN]
    )


def test_a_new_task_needs_its_support_set_and_a_known_one_does_not(regressor):
    chex.assert_shape(regressor.predict(X[QUERY], **NEW), (90,))
    assert regressor.score(X[QUERY], Y[QUERY], **NEW) > 0.99
    assert regressor.score(X[KNOWN], Y[KNOWN], groups=SITES[KNOWN]) > 0.99
    with pytest.warns(auto.DataWarning, match="6 tasks with no support rows"):
        assert regressor.score(X[QUERY], Y[QUERY], groups=SITES[QUERY]) < 0.7
    alone = regressor.predict(X[QUERY][:15], support=(X[SUPPORT][:5], Y[SUPPORT][:5]))
    np.testing.assert_allclose(alone, regressor.predict(X[QUERY], **NEW)[:15])


@quick_fits()
def test_it_clones_pickles_and_ends_a_pipeline(regressor):
    expected = regressor.predict(X[QUERY], **NEW)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(regressor)).predict(X[QUERY], **NEW), expected
    )
    fresh = clone(regressor)
    assert is_regressor(fresh)
    assert fresh.get_params() == regressor.get_params()
    with pytest.raises(NotFittedError):
        fresh.predict(X)
    pipeline = make_pipeline(StandardScaler(), fresh)
    pipeline.fit(X[KNOWN], Y[KNOWN], fewshotregressor__groups=SITES[KNOWN])
    support = (pipeline[:-1].transform(X[SUPPORT]), Y[SUPPORT], SITES[SUPPORT])
    predictions = pipeline.predict(X[QUERY], groups=SITES[QUERY], support=support)
    np.testing.assert_allclose(predictions, expected, atol=1e-3)


@quick_fits()
def test_classes_keep_their_names_even_if_they_look_missing():
    names = np.array(["NA", "EU"])[1 * (Y > 5)]
    model = auto.FewShotClassifier(5, method="mixed").fit(X[KNOWN], names[KNOWN], SITES[KNOWN])
    new = NEW | {"support": (X[SUPPORT], names[SUPPORT], SITES[SUPPORT])}
    assert is_classifier(model)
    assert model.classes_.tolist() == ["EU", "NA"]
    np.testing.assert_allclose(model.predict_proba(X[QUERY], **new).sum(1), 1)
    assert model.score(X[QUERY], names[QUERY], **new) > 0.8


def test_a_slip_gets_its_cause(regressor):
    with pytest.raises(md.InputError, match="each row's task"):
        clone(regressor).fit(X, Y)
    with pytest.raises(md.InputError, match="both in groups and in support"):
        regressor.predict(X[QUERY], support=NEW["support"])
    with pytest.raises(ValueError, match="has 1 features"):
        regressor.predict(X[:, :1])
    with pytest.raises(md.InputError, match="gives no intervals"):
        regressor.predict_interval(X[QUERY], **NEW)


@quick_fits()
def test_dropped_labels_give_a_warning_whose_advice_works():
    y, model = np.where(np.arange(600) == 7, -999, Y), auto.FewShotRegressor(5, method="mixed")
    with pytest.warns(auto.DataWarning) as caught:
        model.fit(X, y, SITES)
    assert "(give missing=[] if it is real); first at row 7, column 'y'" in str(caught[0].message)
    assert "599 of 600" in model.results_.data
    assert "600 of 600" in model.set_params(missing=[]).fit(X, y, SITES).results_.data
    with pytest.raises(md.InputError, match='give missing="y=999"'):
        model.set_params(missing=None).fit(X, abs(y), SITES)
    with pytest.warns(auto.DataWarning, match="no label"):
        assert "599 of 600" in model.set_params(missing="y=999").fit(X, abs(y), SITES).results_.data


@pytest.mark.filterwarnings("ignore::metadeconf.auto.DataWarning")
@quick_fits()
def test_cross_validation_fails_with_the_line_that_works():
    model, frame = auto.FewShotRegressor(5, method="mixed"), pl.DataFrame(X)
    with pytest.raises(ValueError, match=r'params={"groups": sites}'):
        cross_val_score(model, frame, Y, groups=SITES, cv=GroupKFold(2))
    scores = cross_val_score(
        model, frame, Y, groups=SITES, cv=GroupKFold(2), params={"groups": SITES}
    )
    assert np.isfinite(scores).all()


@pytest.mark.filterwarnings("ignore::metadeconf.auto.DataWarning")
@quick_fits()
def test_ordered_classes_are_ratings_and_one_of_an_unused_task_is_never_predicted():
    y = pd.Series(pd.cut(X[:, 0], [-99, 3, 7, 90, 99], labels=["low", "mid", "high", "absurd"]))
    y[0], sites = "absurd", np.where(np.arange(600) == 0, 99, SITES)
    model = auto.FewShotClassifier(5, method="mixed+ordered").fit(X, y, sites)
    assert model.results_.likelihood is None and "expected_value_mse" in model.results_.scores
    assert model.predict_proba(X[1:9], sites[1:9])[:, 0].max() < 0.01
    assert model.score(X[1:], y[1:], groups=sites[1:]) > 0.8
