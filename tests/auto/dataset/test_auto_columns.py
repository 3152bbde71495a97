"""What `fit` takes a column for, and what its intervals count as independent."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import metadeconf as md
from metadeconf.audit.estimate import Estimate
from metadeconf.auto.dataset.features import CategoryColumn, NumberColumn, recognise
from metadeconf.auto.dataset.loading import load_dataset, open_data
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.dataset.target_kinds import infer_labels
from metadeconf.auto.io.table import Table

AMOUNTS = [str(number) for number in range(990, 1010)]


def table_of(cells):
    return Table("t.csv", pd.DataFrame({"v": cells}))


def recognised(cells, categorical=False):
    return recognise(
        table_of(cells), "v", np.zeros(len(cells), int), np.ones(len(cells), bool), categorical
    )[0]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["007", "120"] * 5, CategoryColumn),
        (["0950", *AMOUNTS], NumberColumn),
        (["09", "10.5", "11"], NumberColumn),
        (["ND"] * 30 + AMOUNTS, NumberColumn),
        (["none of them"] * 30 + ["1", "2"], CategoryColumn),
    ],
)
def test_a_few_odd_cells_do_not_change_a_columns_kind(cells, kind):
    assert isinstance(recognised(cells), kind)


def test_a_leading_zero_among_many_labels_is_asked_about():
    table = table_of([f"{number:02}" for number in range(9, 30)])
    with pytest.raises(md.InputError, match=r"'09'.*--objective"):
        infer_labels(table, "v", None, np.ones(len(table), bool))


def test_a_whole_float_is_one_category_however_it_was_saved():
    column = recognised(["1.0", "2.0"] * 5, categorical=True)
    assert column.read(table_of([2.0, 1.0, np.nan])).ravel().tolist() == [1, 0, -1]


def test_amounts_with_a_long_tail_get_their_logarithm_too():
    amounts = np.exp(np.random.default_rng(0).normal(0, 2, 500))
    logarithms = recognised(amounts).read(table_of(amounts))[:, 1]
    assert np.corrcoef(logarithms, np.log(amounts))[0, 1] > 0.98
    assert recognised(AMOUNTS).width == 1


def test_a_value_in_another_unit_is_noted():
    recognised(AMOUNTS).read(table := table_of(["1000", "1000000"]))
    assert "1 row with a value far from those in training" in table.notes[0]


@pytest.mark.parametrize(
    ("roles", "units"),
    [
        ({"task": "task", "target": "x"}, 8),
        ({"task": "task", "target": "x", "group": "pair"}, 4),
        ({"target": "task", "objective": "classification"}, 8),
    ],
)
def test_scores_count_tasks_groups_or_classes(roles, units):
    tasks = np.arange(480) // 12
    noise = np.random.default_rng(0).normal(size=(2, 480))
    frame = pd.DataFrame({"task": tasks, "pair": tasks // 2, "x": noise[0], "z": noise[1]})
    settings = Settings(**roles)
    scoring_set = load_dataset(open_data(frame, settings), settings).scoring_sets["test"]
    means = scoring_set.by_unit(scoring_set.units * 1.0)
    assert len(means) == units
    np.testing.assert_allclose(means, np.unique(scoring_set.units[scoring_set.episodes.query.mask]))


def test_the_interval_is_students():
    scores = np.array([1.0, 2.0, 4.0])
    found = Estimate.of(scores)
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))
