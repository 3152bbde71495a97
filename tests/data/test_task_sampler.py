import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, adapted_scores, make_episodes, take
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import metadeconf as md
from metadeconf.base.objectives import pearson

SIZES = [3, 5, 40, 4, 12, 60]
TASKS = np.random.default_rng(0).permutation(np.repeat(np.arange(6), SIZES))
ROW_IDS = np.arange(len(TASKS))
IN_SUPPORT = np.array([(TASKS[:row] == TASKS[row]).sum() % 3 > 0 for row in ROW_IDS])


def sampler(**options):
    settings = {"y": 10.0 * ROW_IDS, "tasks": TASKS, "shots": 2, "queries": 30, **options}
    return md.data.task_sampler(ROW_IDS[:, None], **settings)


def real_ids(rows):
    return np.asarray(rows.x)[np.asarray(rows.mask), 0]


@given(seed=st.integers(0, 10_000))
def test_a_task_has_distinct_rows_of_its_own_and_as_many_as_it_can_give(seed):
    episodes = jax.device_get(sampler().sample(jax.random.key(seed), 10))
    chex.assert_shape(episodes.query.y, (10, 30, 1))
    np.testing.assert_array_equal(episodes.query.y, 10 * episodes.query.x)
    for index in range(10):
        task = take(episodes, index)
        (owner,) = set(TASKS[np.concatenate([rows.x[:, 0] for rows in task])])
        support, query = map(real_ids, task)
        assert len(support) == 2
        assert len({*support, *query}) == 2 + len(query) == min(SIZES[owner], 32)


def test_every_row_of_a_task_is_as_likely_in_the_support_set():
    drawn = sampler(among=TASKS == 4, queries=3).sample(KEY, 3000).support.x
    assert stats.chisquare(np.bincount(drawn.ravel())[TASKS[: drawn.max() + 1] == 4]).pvalue > 1e-3


def test_given_sets_are_kept_whole_and_padded_only_to_their_size_group():
    tasks = list(sampler(in_support=IN_SUPPORT, shots=99).every_task(KEY))
    for kept, rows in ((IN_SUPPORT, 0), (~IN_SUPPORT, 1)):
        drawn = np.concatenate([real_ids(task[rows]) for task in tasks])
        assert sorted(drawn) == ROW_IDS[kept].tolist()
    assert {(len(task.support.x), len(task.query.x)) for task in tasks} == {
        (40, 20),
        (8, 4),
        (2, 1),
    }


def test_a_training_batch_is_traced_once_per_size_group_and_favours_no_task():
    pool, shapes = sampler(in_support=IN_SUPPORT, shots=99), []

    def owners(episodes):
        shapes.append(episodes.support.x.shape)
        return jnp.asarray(TASKS)[episodes.support.x[:, 0, 0]]

    drawn = jax.lax.map(lambda key: pool.on_batch(owners, key, 2), jax.random.split(KEY, 3000))
    assert shapes == [(2, 40, 1), (2, 8, 1), (2, 2, 1)]
    np.testing.assert_allclose(np.bincount(drawn.ravel()), 1000, rtol=0.15)


def test_tasks_in_turn_come_equally_often_and_only_from_among():
    episodes = sampler(in_turn=True, among=TASKS != 2).sample(KEY, 15)
    assert np.bincount(TASKS[episodes.query.x[:, 0, 0]]).tolist() == [3, 3, 0, 3, 3, 3]


def test_centring_uses_the_real_support_labels_alone():
    for task in sampler(in_support=IN_SUPPORT, shots=99, center=True).every_task(KEY):
        expected = 10 * (task.query.x - real_ids(task.support).mean())
        np.testing.assert_allclose(task.query.y, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 3}, "Task 0 needs more than 3 examples"),
        ({"in_support": IN_SUPPORT | (TASKS == 4)}, "Task 4 needs both"),
        ({"y": np.where(ROW_IDS == 7, np.nan, 1)}, "finite numbers"),
        ({"y": np.zeros(3)}, r"y has shape \[3\]"),
        ({"among": TASKS < 0}, "no examples"),
    ],
)
def test_a_pool_that_cannot_serve_is_refused(options, message):
    with pytest.raises(md.InputError, match=message):
        sampler(**options)


def test_r2_is_scipys_on_the_real_rows():
    episodes = make_episodes(query=8)
    query = episodes.query._replace(mask=np.arange(8) < np.array([[8], [3], [5]]))
    episodes = episodes._replace(query=query)
    learner = md.learner(md.models.mlp((6,)), md.regression("r2"))
    state = md.init(learner, KEY, episodes)
    expected = [
        stats.pearsonr(adapted_scores(learner, state, take(episodes, task))[real], y[real])[0] ** 2
        for task, (y, real) in enumerate(zip(query.y, query.mask, strict=True))
    ]
    assert md.evaluate(learner, state, episodes).mean == pytest.approx(np.mean(expected), 1e-4)


@given(value=st.floats(-100, 100, width=32))
def test_a_constant_has_no_correlation_and_a_diverged_model_is_not_hidden(value):
    varied, real = jnp.arange(7.0)[:, None] ** 2, jnp.ones(7, bool)
    assert pearson(jnp.full((7, 1), value), varied, real) == 0
    assert jnp.isnan(pearson(jnp.full((7, 1), jnp.nan), varied, real))
