"""The estimators, as scikit-learn's own tools use them."""

import pickle

import chex
import numpy as np
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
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


def test_it_clones_pickles_and_ends_a_pipeline(regressor, one_reference):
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
    made = pipeline.predict(X[QUERY], groups=SITES[QUERY], support=support)
    np.testing.assert_allclose(made, expected, atol=1e-3)


def test_classes_keep_their_names_even_if_they_look_missing(one_reference):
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
