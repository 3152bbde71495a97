"""The quick model's choice among likelihoods, and the columns that mark and weigh labels."""

import numpy as np
import pandas as pd
import pytest
from helpers import dataset_of, quick_fits
from scipy import special

import metadeconf as md
from metadeconf.auto.selection.label_kinds import check_method, with_kind_of_label
from metadeconf.auto.selection.likelihood_choice import Judge, choose


@pytest.fixture(autouse=True)
def fewer_episodes():
    with quick_fits():
        yield


RANDOM, TASK = np.random.default_rng(0), np.arange(1500) // 20
X, NOISE = RANDOM.normal(size=(2, 1500))
LATENT = 0.7 * X + 0.7 * RANDOM.normal(size=75)[TASK]
TABLE = pd.DataFrame({"task": TASK, "x": X})


@pytest.mark.parametrize(
    ("y", "words"),
    [
        (LATENT + NOISE / 3, "either sign"),
        (500 + LATENT + NOISE / 3, "either sign"),
        (RANDOM.poisson(np.exp(1 + LATENT)), "count"),
        (np.exp(3 + LATENT + NOISE / 3), "positive amount, on a logarithmic"),
        (np.exp(3 + LATENT + NOISE / 3) * (RANDOM.random(1500) > 0.3), "0 or more"),
        (special.expit(2 * LATENT + NOISE / 2), "share from 0 to 1"),
        (100 * special.expit(2 * LATENT + NOISE / 2), "share from 0 to 100"),
        (np.clip(4 + LATENT + NOISE / 2, 1, 5).round(), "rating of 5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_kind_that_gave_the_labels_is_chosen(y, words):
    judge = Judge.of(dataset_of(TABLE.assign(y=y), objective="regression"))
    assert words in choose(judge.screened()).likelihood.description


@pytest.mark.parametrize(
    ("y", "options", "ways"),
    [
        (np.minimum(RANDOM.poisson(np.exp(LATENT / 2)), 9), {}, None),
        (np.minimum(RANDOM.poisson(np.exp(LATENT / 2)), 3), {"likelihood": "rating"}, 4),
        (np.clip(2 + LATENT + NOISE / 2, 0, 4).round(), {}, 5),
        (RANDOM.integers(3, size=1500), {}, 3),
    ],
)
def test_a_few_whole_numbers_are_counts_only_if_they_behave_so(y, options, ways):
    assert with_kind_of_label(dataset_of(TABLE.assign(y=y), **options), None).tasks.ways == ways


def test_bounds_in_the_label_and_in_a_column_are_the_same():
    y, sides = np.clip(LATENT, -1, 1).round(3), np.sign(LATENT) * (np.abs(LATENT) > 1)
    marks = pd.Series(sides).map({-1: "<", 0: "", 1: ">"})
    for table, options in (
        (TABLE.assign(y=marks + y.astype(str)), {}),
        (TABLE.assign(y=y, relation="'" + marks.replace("", "=") + "'"), {"bound": "Relation"}),
    ):
        dataset = dataset_of(table, **options)
        np.testing.assert_array_equal(np.hstack(dataset.tasks.answers[:2]).T, [y, sides])
        assert list(dataset.schema.places) == ["x"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"relation": np.where(X > 1, ">", "=")}, {}, "give --bound=relation"),
        ({"relation": "about"}, {"bound": "relation"}, "--bound needs =, <"),
        ({"w": X}, {"weight": "w"}, "a weight must be a number of at least 0"),
        ({}, {"weight": "y"}, "has another purpose too"),
        ({}, {"likelihood": "count"}, "do not suit the likelihood count"),
        ({}, {"likelihood": "gamma"}, "Unknown likelihood"),
        ({"same": 1}, {"keep": ["same"]}, "'same' is no input.*the same in all"),
    ],
)
def test_unusable_marks_and_kinds_get_their_cause(columns, options, message):
    with pytest.raises(md.InputError, match=message):
        check_method(None, dataset_of(TABLE.assign(y=LATENT, **columns), **options))
