"""`suggest`, as a user meets it."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import quick_fits
from scipy import spatial
from search_table import GRID, PAST, PEAKS, campaign

from metadeconf import auto, cli
from metadeconf.base.errors import InputError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::metadeconf.auto.DataWarning"),
]
NEW = campaign(100).set_axis([f"row {at}" for at in GRID.index])
POOL = NEW.drop(columns=["task", "y"])
FEW = NEW.iloc[[3, 40, 77]]


def fitted(table, audited=False, **options):
    with quick_fits(audit=audited, plots=audited):
        return auto.fit(table, **{"task": "task", "target": "y", "verbose": False} | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search") / "fit"
    fitted(PAST, audited=True, workdir=folder, steps=40)
    return folder


@pytest.fixture(scope="module")
def default(folder):
    return auto.load(folder)


@pytest.fixture(scope="module")
def prior():
    """A named method stores no kinds, so its own distributions guide the search."""
    return fitted(PAST, method="prior", steps=200)


@pytest.fixture(params=["default", "prior"])
def results(request):
    return request.getfixturevalue(request.param)


def searched(results, rows, trials, **options):
    tried = rows[:0]
    for _ in range(trials):
        with warnings.catch_warnings(action="ignore"):
            picked = results.suggest(support=tried, candidates=rows.drop(columns="y"), **options)
        tried = pd.concat([tried, rows.loc[picked.index]])
    return tried


@pytest.mark.parametrize("number", [100, 101])
def test_a_few_trials_find_the_peak_of_either_kind(results, number):
    rows = campaign(number)
    assert searched(results, rows, 6).y.max() >= rows.y.nlargest(2).min()


def test_the_lowest_is_found_as_well(results):
    assert searched(results, NEW, 5, goal="min").y.min() < NEW.y.min() + 0.03 * np.ptp(NEW.y)


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_task_unlike_the_known_ones_is_searched_by_its_own_labels(results, unit):
    distances = np.square(NEW.heat - 0.05) + np.square(NEW.acid - 0.1)
    rows = NEW.assign(
        y=unit * (10 + 50 * np.exp(-distances / 0.3) * (1 - (NEW.metal == "zinc") / 3))
    )
    assert searched(results, rows, 14).y.max() >= rows.y.nlargest(3).min()


def test_a_first_batch_covers_both_kinds(default):
    picked = default.suggest(candidates=POOL, count=2)
    np.testing.assert_allclose(sorted(picked[["heat", "acid"]].to_numpy().tolist()), PEAKS)
    assert picked.chance_of_improvement.tolist() == [1, 1]


def test_a_batch_from_a_dense_pool_is_no_cluster_of_neighbours(results):
    places = np.random.default_rng(0).random((6000, 2))
    pool = pd.DataFrame({"heat": places[:, 0], "acid": places[:, 1], "metal": "zinc"})
    picked = results.suggest(support=FEW[:1], candidates=pool, count=6)
    assert picked.index[0] == results.suggest(support=FEW[:1], candidates=pool).index[0]
    assert spatial.distance.pdist(places[picked.index]).min() > 0.04


@pytest.mark.parametrize("goal", ["max", "min"])
def test_the_output_is_that_of_predict_with_the_chance_of_beating_the_best(results, goal):
    picked = results.suggest(support=FEW, candidates=POOL, count=3, goal=goal)
    expected = results.predict(support=FEW, query=POOL.loc[picked.index])
    pd.testing.assert_frame_equal(picked.drop(columns="chance_of_improvement"), expected)
    chance = picked.chance_of_improvement.iloc[0]
    level = 1 - chance if goal == "max" else chance
    at_level = results.predict(support=FEW, query=expected[:1][POOL.columns], quantiles=level)
    assert at_level.iloc[0, -1] == pytest.approx(FEW.y.agg(goal), rel=1e-4)


def test_a_measured_row_comes_again_only_if_asked(default):
    measured = NEW.iloc[2:].assign(metal=lambda rows: rows.metal.str.upper())
    with pytest.warns(auto.DataWarning, match="fewer than 5 different candidates left"):
        picked = default.suggest(support=measured, candidates=POOL, count=5)
    assert set(picked.index) == set(POOL.index[:2])
    assert default.suggest(support=NEW, candidates=POOL, repeats=True).index[0] in NEW.y.nlargest(3)
    with pytest.raises(InputError, match="measured already"):
        default.suggest(support=NEW, candidates=POOL)


def test_two_categories_that_training_lacked_are_two_candidates(default):
    pool = POOL[:2].assign(metal=["gold", "lead"])
    with pytest.warns(auto.DataWarning, match="a category that is unseen"):
        picked = default.suggest(support=pool[:1].assign(y=20), candidates=pool)
    assert picked.metal.tolist() == ["lead"]


def test_a_warning_points_at_the_callers_line(default, folder):
    rows = NEW[:2].assign(metal="gold")
    for call in (
        lambda: auto.suggest(folder, support=FEW, candidates=rows),
        lambda: auto.predict(folder, support=FEW, query=rows),
        lambda: default.suggest(support=FEW, candidates=rows),
        lambda: default.predict(support=FEW, query=rows),
        lambda: default.log_score(support=FEW, query=rows),
    ):
        with pytest.warns(auto.DataWarning) as caught:
            call()
        places = {(warning.filename, warning.lineno) for warning in caught}
        assert places == {(__file__, call.__code__.co_firstlineno)}


def test_copies_among_the_candidates_change_nothing(default):
    copies = pd.concat([POOL] * 30)
    picked = default.suggest(support=FEW, candidates=copies, count=np.int64(40))
    assert picked.index.equals(default.suggest(support=FEW, candidates=POOL, count=40).index)


def test_a_run_that_diverged_does_not_spoil_the_search(results):
    support = NEW[::7].assign(y=lambda rows: rows.y.where(rows.y > rows.y.min(), -1e6))
    with pytest.warns(auto.DataWarning):
        picked = results.suggest(support=support, candidates=POOL, count=3)
    assert NEW.y[picked.index].max() >= NEW.y.nlargest(4).min()


def test_a_bound_on_the_worse_side_is_not_the_best_so_far(default):
    support = FEW.astype({"y": object}).assign(y=["<500", *FEW.y[1:]])
    with pytest.warns(auto.DataWarning, match="a bound"):
        picked = default.suggest(support=support, candidates=POOL)
    assert picked.chance_of_improvement.item() > 0.3


def test_each_task_gets_the_picks_that_it_would_get_alone(results):
    both = pd.concat([campaign(100), campaign(101)], ignore_index=True)
    support, pool = both[::20], both.drop(columns="y")
    alone = [
        results.suggest(support=support[support.task == name], candidates=rows, count=3)
        for name, rows in pool.groupby("task")
    ]
    together = results.suggest(support=support, candidates=pool, count=3)
    pd.testing.assert_frame_equal(together, pd.concat(alone))


def test_rows_that_are_picked_to_learn_from_predict_better_than_random_ones(prior):
    def error(rows, support):
        output = prior.predict(support=support, query=rows, intervals=False)
        return np.square(output.prediction - rows.y).mean()

    chosen, random = [], []
    for rows in map(campaign, range(100, 106)):
        picked = prior.suggest(candidates=rows.drop(columns="y"), count=4, goal="learn")
        chosen.append(error(rows, rows.loc[picked.index]))
        random += [error(rows, rows.sample(4, random_state=seed)) for seed in range(5)]
    assert np.mean(chosen) < 0.7 * np.mean(random)


def test_the_command_and_other_frames_give_the_same_rows(default, folder, tmp_path):
    expected = default.suggest(support=FEW, candidates=POOL, count=3).reset_index(drop=True)
    FEW.to_csv(tmp_path / "support.csv", index=False, sep=";")
    POOL.rename(columns=str.upper).to_csv(tmp_path / "candidates.csv", index=False)
    files = [f"--{name}={tmp_path / name}.csv" for name in ("support", "candidates", "out")]
    cli.main(["suggest", str(folder), "--count=3", *files])
    written = pd.read_csv(tmp_path / "out.csv").rename(columns=str.lower)
    other = auto.suggest(folder, support=FEW, candidates=pl.from_pandas(POOL), count=3)
    for found in (written, other.to_pandas()):
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)


@pytest.mark.parametrize("empty", [pd.DataFrame(), NEW[:0]])
def test_an_empty_support_set_is_none(default, empty):
    pd.testing.assert_frame_equal(
        default.suggest(support=empty, candidates=POOL), default.suggest(candidates=POOL)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": "best"}, "Unknown goal 'best'"),
        ({"count": 0}, "count"),
        ({"count": 1001}, "limit of 1,000 suggestions"),
        ({"seek": "heat"}, "the targets are 'y'"),
        ({"candidates": POOL[:0]}, "no rows to choose from"),
        ({"candidates": POOL.drop(columns="heat")}, "lacks the input columns 'heat'"),
        ({"support": FEW.assign(y=[1, 2, "lost"])}, "a label must be a number"),
    ],
)
def test_bad_input_is_refused(default, options, message):
    with pytest.raises(InputError, match=message):
        default.suggest(**{"candidates": POOL} | options)


def test_the_audit_replays_searches_on_the_test_tasks(default, folder):
    assert "with suggest" in auto.audit(folder).answers["Would suggest have helped?"]
    assert "Would its suggestions have helped?" in (folder / "report.html").read_text()
    ours, average, random = map(np.mean, default.plots["search"]["regrets"]["max"].values())
    assert ours < average < random


def test_a_goal_for_classes_seeks_the_named_one():
    def as_classes(rows, names):
        return rows.assign(y=np.where(rows.y > rows.groupby("task").y.transform("median"), *names))

    results, rows = (
        fitted(as_classes(PAST, ["won", "lost"]), method="trees"),
        as_classes(NEW, ["won", "lost"]),
    )
    with pytest.raises(InputError, match="Say with --seek which of the classes"):
        results.suggest(candidates=POOL)
    for options, name in [({"seek": "Won"}, "won"), ({"seek": "won", "goal": "min"}, "lost")]:
        assert (searched(results, rows, 3, count=4, **options).y == name).mean() > 0.75
    assert len(results.suggest(support=rows[::9], candidates=POOL, count=3, goal="learn")) == 3


def test_a_goal_concerns_one_of_several_targets():
    both = PAST.assign(cost=PAST.heat + PAST.acid + PAST.y / 1000)
    results = fitted(both, target=["y", "cost"], method="trees")
    support = both[:98:30].assign(task="new")
    with pytest.raises(InputError, match="Say with --seek which of the targets"):
        results.suggest(candidates=POOL)
    picked = results.suggest(support=support, candidates=POOL, seek="cost")
    assert picked[["heat", "acid"]].to_numpy().tolist() == [[1, 1]]


@quick_fits(refit=False)
def test_a_count_improves_only_if_it_is_strictly_better():
    counts = PAST.assign(y=np.random.default_rng(0).poisson(PAST.y / 10))
    results = fitted(counts, method="prior", likelihood="count", steps=40)
    support = FEW.assign(y=[1, 3, 2])
    picked = results.suggest(support=support, candidates=POOL, goal="min")
    at_zero = results.log_score(support=support, query=POOL.loc[picked.index].assign(y=0))
    assert picked.chance_of_improvement.item() == pytest.approx(np.exp(at_zero.item()))
