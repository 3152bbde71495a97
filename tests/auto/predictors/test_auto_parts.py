"""The steps of `fit`, each against a plain route."""

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, dataset_of, make_episodes
from hypothesis import given
from hypothesis import strategies as st

import metadeconf as md
from experiments.datasets.planted import planted
from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.dataset.splitting import SPLITS, linked_tasks, split_tasks
from metadeconf.auto.predictors.base import Predictor, distribution_around
from metadeconf.auto.predictors.kernels import SupportKernel
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.predictors.preparation import Inputs, Preparation, Prepared
from metadeconf.data.ragged import _distinct
from metadeconf.gp.likelihoods import Normal

TABLE = planted("linear", "nothing", tasks=20, seed=0)


def test_a_draw_has_distinct_rows_and_each_row_is_as_likely():
    draw = jax.jit(jax.vmap(_distinct, (0, None, None)), static_argnums=2)
    for size in (1, 3, 5, 7, 23):
        drawn = np.asarray(draw(jax.random.split(KEY, 4000), size, 5))[:, :size]
        assert all(len(set(row)) == min(size, 5) for row in drawn.tolist())
        np.testing.assert_allclose(np.bincount(drawn[:, 0]) / 4000, 1 / size, atol=0.03)


@given(st.lists(st.integers(0, 14), min_size=30, max_size=60), st.integers(0, 99))
def test_a_group_stays_in_one_split(groups, seed):
    groups = np.array([*groups, *range(15, 45)])
    places = split_tasks(linked_tasks(np.arange(len(groups)), groups), 2, seed)
    assert pd.Series(places).groupby(groups).nunique().max() == 1
    assert set(places) == {0, 1, 2}


def test_a_task_in_two_groups_joins_them():
    units = linked_tasks(np.array([0, 1, 1, 2, 3, 4]), np.array([0, 0, 1, 1, -1, -1]))
    assert units.tolist() == [0, 0, 0, 1, 2]


def test_episodes_keep_to_their_task_and_split_and_order():
    random = np.random.default_rng(0)
    table = TABLE.sample(frac=0.5, random_state=0).reset_index(drop=True)
    days = pd.Timestamp(2024, 1, 1) + pd.to_timedelta(random.permutation(len(table)), "D")
    table["day"] = days.strftime("%d.%m.%Y")
    table["region"] = table.task.str[-1]
    dataset = dataset_of(table, order="day", group="region", shots=4)
    assert list(dataset.schema.places) == ["day", "x0", "x1", "x2"]
    regions = []
    for split in SPLITS:
        support, query = dataset.scoring_sets[split].episodes
        regions.append(set(table.region[support.x[:, 0]]))
        for known, asked, real in list(zip(support.x, query.x, query.mask, strict=True))[:30]:
            task_rows = np.flatnonzero(table.task == table.task[known[0]])
            task_rows = task_rows[np.argsort(days[task_rows])]
            assert known.tolist() == task_rows[:4].tolist()
            assert sorted(asked[real]) == sorted(task_rows[4:])
    assert sum(map(len, regions)) == len(set.union(*regions)) == 10


def test_an_ordered_training_episode_may_start_late_and_never_looks_back():
    tasks = dataset_of(TABLE.assign(t=TABLE.index % 50), order="t", shots=4).tasks
    support, query = tasks.draw(tasks.folds > 0, KEY, 600)
    assert (np.diff(support.x) == 1).all()
    assert ((query.x > support.x[:, -1:]) & (query.x // 50 == support.x[:, :1] // 50))[
        query.mask
    ].all()
    assert query.mask.any(1).all()
    assert (support.x[:, 0] % 50 > 0).mean() == pytest.approx(0.5, abs=0.07)
    assert (tasks.folds[support.x // 50] > 0).all()


def test_times_are_measured_from_the_last_support_row_to_the_second_in_a_long_table():
    seconds = TABLE.index // 50 * 3e7 + TABLE.index % 50
    dataset = dataset_of(TABLE.assign(t=seconds), order="t", shots=4)
    episodes, order = dataset.scoring_sets["test"].episodes, dataset.schema.order
    since = (
        dataset.schema.inputs(dataset.stored, episodes).query.x[..., 1]
        * order.within
        * order.spread
    )
    np.testing.assert_allclose(since, episodes.query.x % 50 - 3, atol=0.01)


def test_scale_and_column_order_do_not_matter_and_test_tasks_shape_nothing():
    dataset = dataset_of(TABLE)
    scaled = dataset_of(
        TABLE.assign(x0=TABLE.x0 * 1e-9, x1=TABLE.x1 + 1e9, y=TABLE.y * 1e20).iloc[:, ::-1]
    )
    np.testing.assert_allclose(scaled.stored, dataset.stored, atol=1e-5)
    np.testing.assert_allclose(
        *(data.tasks.targets[0].on_scale(data.tasks.answers.y) for data in (scaled, dataset)),
        atol=1e-5,
    )
    shift = 100 * dataset.tasks.rows_in(dataset.tasks.in_split("test"))
    moved = dataset_of(TABLE.assign(x0=TABLE.x0 + shift, y=TABLE.y + shift))
    used = ~shift.astype(bool)
    np.testing.assert_array_equal(moved.stored[used], dataset.stored[used])
    assert moved.tasks.targets[0].spread == dataset.tasks.targets[0].spread


def test_what_is_left_out_or_filled_in_is_counted():
    table = TABLE.astype(object).assign(
        zip=["01067", "10115"] * 500, same=1, note=TABLE.y.map("about {}".format)
    )
    table["note"] = "sample " + table.note.astype(str) + table.index.astype(str)
    table.loc[[3, 4], "x0"], table.loc[5, "x0"] = None, "high"
    table.loc[6, "y"], table.loc[7, "task"], table.loc[8, "task"] = None, " ", "tiny"
    dataset = dataset_of(table)
    notes = " ".join(dataset.notes)
    for words in (
        "2 rows with no number",
        "1 row with a word in place of a number, taken as missing; first at row 5, column 'x0'",
        "1 row with no label",
        "1 row with no task",
        "1 task with under 11 usable rows (1 in all), not used: 'tiny'",
        "the same in all training rows: 'same'",
        "--smiles): 'note'",
    ):
        assert words in notes
    assert (dataset.tasks.owners >= 0).sum() == 997
    decoded = np.asarray(dataset.schema.decode(dataset.stored))[:, dataset.schema.places["zip"]]
    np.testing.assert_array_equal(decoded, pd.get_dummies(table.zip))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": ["high", *TABLE.y[1:]]}, {}, "row 0, column 'y', 'high': a label must be a number"),
        ({"y": 1.5}, {}, "'y' is the same in all training rows"),
        ({"task": "one"}, {}, "has 1 task of more than 10 usable rows, and 6 are needed"),
        ({"g": 1}, {"group": "g"}, "groups cannot be split"),
        ({"t": "soon"}, {"order": "t"}, "--order needs a number or a date"),
        ({}, {"task": None}, "name the column of tasks with --task"),
        ({}, {"task": "y"}, "has another purpose too"),
        ({}, {"ignore": ["x0", "x1", "x2"]}, "no column to predict from"),
        ({}, {"shots": 0}, "shots is 0"),
    ],
)
def test_unusable_data_gets_its_cause(change, options, message):
    with pytest.raises(md.InputError, match=message):
        dataset_of(TABLE.assign(**change), **options)


@pytest.mark.parametrize(
    ("extra", "idle", "informative"),
    [
        ("noise", [], []),
        ("id", ["site0"], []),
        ("range", [f"x{n}" for n in range(2, 8)], ["x0", "x1"]),
    ],
)
def test_identifying_columns_are_found(extra, idle, informative):
    columns = dataset_of(planted("bump", extra, tasks=20, seed=0)).identity.columns
    for kind, names in ((False, idle), (True, informative)):
        assert sorted(column.column for column in columns if column.informative == kind) == names


def test_flags_identify_tasks_only_once_there_are_enough_to_name_them():
    table = planted("linear", "nothing", tasks=100, seed=0)
    flags = np.random.default_rng(0).integers(2, size=(100, 8)).repeat(50, 0)
    for count, idle in ((2, 0), (8, 4)):
        dataset = dataset_of(table.join(pd.DataFrame(flags[:, :count]).add_prefix("flag")))
        assert len(dataset.identity.idle(dataset.schema)) == idle


def test_a_date_that_only_names_a_task_is_idle_and_one_that_passes_is_kept():
    days = np.random.default_rng(1).permutation(300)[TABLE.index // 50] * 10
    opened, seen = (
        pd.Timestamp(2020, 1, 1) + pd.to_timedelta(offsets, "D")
        for offsets in (days, days + TABLE.index % 50)
    )
    dataset = dataset_of(TABLE.assign(opened=opened, seen=seen))
    assert dataset.identity.idle(dataset.schema) == ["opened"]


def masked(episodes, shots):
    support, query = (Rows(x, y, np.ones(x.shape[:2], bool)) for x, y, *_ in episodes)
    support.mask[:, shots:] = False
    return Episodes(support, query)


def prepared(name, dataset):
    return Method.named(name).under(Normal()).training_set(dataset, dataset.tasks.folds > 0, 0)


def test_preparation_uses_the_real_support_rows_and_is_undone():
    class Oracle(Predictor):
        def predict(self, episodes):
            return distribution_around(episodes.query.y)

    episodes, centred = masked(make_episodes(), 3), np.array([0, 1, 0])
    inputs = Inputs(np.arange(3), np.array([1, 0.5, 1]), centred, centred, [], 3, ())
    preparation = Preparation(inputs, 1.0, None, Normal(center=7, spread=4), None, 1, False, False)
    (x, y, *_), query = episodes
    prepared, expected = preparation.apply(episodes).query, query.x.copy()
    expected[..., 1] = (query.x[..., 1] - x[:, :3, 1].mean(1, keepdims=True)) / 2
    np.testing.assert_allclose(prepared.x, expected, atol=1e-6)
    np.testing.assert_allclose(
        prepared.y, (query.y - y[:, :3].mean(1, keepdims=True)) / 4, atol=1e-6
    )
    restored = Prepared(preparation, Oracle()).predict(episodes).mean()
    np.testing.assert_allclose(restored, query.y[..., 0], atol=1e-5)


def test_a_predictor_gets_no_column_that_only_names_a_task_and_no_category_it_never_saw():
    dataset = dataset_of(planted("linear", "id", tasks=40, seed=0))
    batch = next(dataset.batches(dataset.scoring_sets["test"].episodes))
    dropped, shrunk, plain = (
        prepared(name, dataset).preparation.apply(batch).query.x
        for name in ("drop", "shrink", "maml")
    )
    np.testing.assert_array_equal([dropped, shrunk], [batch.query.x[..., :3]] * 2)
    assert batch.query.x[..., 3:].any()
    np.testing.assert_array_equal(plain, np.pad(dropped, ((0, 0), (0, 0), (0, 40))))


def test_shrink_leaves_an_idle_column_its_own_values_in_two_episodes_of_five():
    dataset = dataset_of(planted("linear", "code", tasks=40, seed=0))
    shrunk, plain = (
        prepared(name, dataset).episodes(20_000).query.x for name in ("shrink", "maml")
    )
    kept = (shrunk == plain).all(1).mean(0)
    idle = dataset.schema.inputs_of(dataset.identity.idle(dataset.schema))
    np.testing.assert_allclose(kept[idle], 0.42, atol=0.07)
    assert (np.delete(kept, idle) == 1).all()


def test_a_prior_trains_on_support_sets_of_every_size():
    support, query = prepared("prior", dataset_of(TABLE, shots=4)).drawn()
    assert set(support.mask.sum(1)) == {0, 1, 2, 3, 4}
    pairs = (
        (support.x[..., None] == query.x[:, None]) & support.mask[..., None] & query.mask[:, None]
    )
    assert not pairs.any()


def test_the_linear_kernel_gives_least_squares_on_the_real_rows():
    episodes = masked(make_episodes(support=9), 7)
    fitted = SupportKernel([1e7, 1e7], 0)(episodes, episodes.support.y)
    chex.assert_shape(fitted, (3, 5, 1))
    known, asked = (np.pad(rows.x[0], ((0, 0), (0, 1)), constant_values=1) for rows in episodes)
    weights = np.linalg.lstsq(known[:7], episodes.support.y[0, :7])[0]
    np.testing.assert_allclose(fitted[0], asked @ weights, atol=1e-4)


def test_method_names():
    names = ["Paper", "bins+dropout", "swap", "center+gp+swap"]
    assert [str(Method.named(name)) for name in names] == ["paper"] * 2 + [
        "maml+swap",
        "gp+swap+center",
    ]
    for name, message in (
        ("gpp", "Unknown"),
        ("gp+maml", "keep one"),
        ("trees+swap", "takes only"),
    ):
        with pytest.raises(md.InputError, match=message):
            Method.named(name)
