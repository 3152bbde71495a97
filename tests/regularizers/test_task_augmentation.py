"""Feature swap, random scaling and task interpolation."""

import jax
import numpy as np
import pytest
from helpers import KEY, build, make_episodes, take
from hypothesis import given
from hypothesis import strategies as st

import metadeconf as md
from metadeconf._engine.encoding import encode_episodes

TASKS = 4
seeds = st.integers(0, 999)


def rewriter(part, ways=None):
    objective = md.classification(ways) if ways else md.regression()
    rewrite = jax.jit(
        lambda key, episodes: part.rewrite_batch(
            key, encode_episodes(objective, episodes), objective
        )
    )
    return lambda seed, episodes: jax.device_get(rewrite(jax.random.key(seed), episodes))


SWAP, NAMED_SWAP = rewriter(md.feature_swap()), rewriter(md.feature_swap([0]))
BLEND, BLEND_CLASSES = rewriter(md.mlti()), rewriter(md.mlti(), ways=3)


def joined(episodes, field="x"):
    return np.concatenate([getattr(rows, field) for rows in episodes], axis=1)


@given(seed=seeds, padding=st.integers(0, TASKS - 1))
def test_swap_moves_the_columns_that_are_constant_in_every_task_to_another_real_task(seed, padding):
    episodes = make_episodes(tasks=TASKS, seed=seed)
    for rows in episodes:
        rows.x[..., 1] = np.arange(TASKS)[:, None]
        rows.x[0, :, 2] = 7
        rows.x[:, 0] = np.nan
    real = np.arange(TASKS) != padding
    masked = (rows._replace(mask=np.isfinite(rows.x[..., 0]) & real[:, None]) for rows in episodes)
    episodes = md.Episodes(*masked)
    mask, before, after = joined(episodes, "mask"), joined(episodes), joined(SWAP(seed, episodes))
    np.testing.assert_array_equal(after[mask][:, [0, 2]], before[mask][:, [0, 2]])
    codes = [np.unique(after[task, mask[task], 1]).item() for task in np.flatnonzero(real)]
    assert sorted(codes) == np.flatnonzero(real).tolist()
    assert (codes != np.flatnonzero(real)).all()


@given(seed=seeds)
def test_a_named_column_gets_another_tasks_values_even_if_it_varies(seed):
    episodes = make_episodes(tasks=2, seed=seed)
    before, after = joined(episodes), joined(NAMED_SWAP(seed, episodes))
    np.testing.assert_array_equal(np.sort(after[..., 0]), np.sort(before[::-1, :, 0]))
    np.testing.assert_array_equal(after[..., 1:], before[..., 1:])


@given(seed=seeds)
def test_mlti_gives_a_task_one_blend_of_inputs_and_labels(seed):
    episodes = make_episodes(tasks=2, seed=seed)
    for rows in episodes:
        rows.x[..., 0] = [[1], [0]]
        rows.y[..., 0] = 3 * rows.x[..., 1]
    blended = BLEND(seed, episodes)
    x, y = joined(blended), joined(blended, "y")
    assert ((x[..., 0] > 0) & (x[..., 0] < 1)).all()
    np.testing.assert_allclose(np.ptp(x[..., 0], axis=1), 0, atol=1e-6)
    np.testing.assert_allclose(y[..., 0], 3 * x[..., 1], atol=1e-5)


@given(seed=seeds)
def test_mlti_makes_each_class_a_blend_with_one_class_of_the_other_task(seed):
    random = np.random.default_rng(seed)

    def rows(per_class):
        y = random.permuted(np.tile(np.arange(3), (2, per_class)), axis=1)
        return md.Rows(np.eye(6, dtype="f4")[y + np.array([[0], [3]])], y)

    episodes = md.Episodes(rows(1), rows(2))
    blended = BLEND_CLASSES(seed, episodes)
    x, y = joined(blended)[0], joined(episodes, "y")[0]
    np.testing.assert_array_equal(joined(blended, "y")[0].argmax(-1), y)
    classes = np.concatenate([np.unique(x[y == label], axis=0) for label in range(3)])
    share = classes[0, 0]
    np.testing.assert_allclose(classes[:, :3], share * np.eye(3), atol=1e-6)
    np.testing.assert_allclose(classes[:, 3:].max(axis=0), 1 - share, atol=1e-6)
    assert 0 < share < 1


@pytest.mark.parametrize(
    ("part", "field", "scaled"),
    [(md.label_scale(3), "y", [0, 1]), (md.input_scale(3, columns=[0, 2]), "x", [0, 2])],
)
def test_scaling_draws_a_log_uniform_factor_for_all_of_a_tasks_rows(part, field, scaled):
    episodes = make_episodes(tasks=1, targets=2)
    rewrite = jax.vmap(lambda key: part.rewrite_task(key, take(episodes, 0)))
    factors = joined(rewrite(jax.random.split(KEY, 2000)), field) / joined(episodes, field)
    np.testing.assert_allclose(np.ptp(factors, axis=1), 0, atol=1e-5)
    np.testing.assert_array_equal(np.delete(factors, scaled, axis=-1), 1)
    powers = np.log(factors[:, 0, scaled]) / np.log(3)
    np.testing.assert_allclose(np.quantile(powers, [0, 0.25, 0.5, 1]), [-1, -0.5, 0, 1], atol=0.06)


@pytest.mark.parametrize(
    ("part", "shapes", "message"),
    [
        (md.feature_swap(), {"tasks": 1}, "has a single task"),
        (md.mlti(), {"tasks": 1}, "has a single task"),
        (md.feature_swap(), {"row": (4, 4, 1)}, "acts on a table's columns"),
        (md.feature_swap([3]), {}, "column 3 is not in the input"),
        (md.input_scale(), {"dtype": "i4"}, "inputs that are integers"),
        (md.label_scale(), {"ways": 3}, "Class labels cannot be scaled"),
    ],
)
def test_tasks_that_a_method_cannot_rewrite_are_refused(part, shapes, message):
    episodes = make_episodes(**shapes)
    with pytest.raises(md.InputError, match=message):
        md.meta_loss(*build(episodes, part, ways=shapes.get("ways")), KEY, episodes)
