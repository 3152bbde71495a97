import chex
import jax
import numpy as np
import pytest
from helpers import KEY, adapted_scores, build, take
from hypothesis import given
from hypothesis import strategies as st

import metadeconf as md

SIZES = [3, 4, 5, 6, 7, 3, 4]
CLASSES = np.random.default_rng(0).permutation(np.repeat(np.arange(7), SIZES))
ROW_IDS = np.arange(len(CLASSES))[:, None]


def sampler(labels, **options):
    names = np.array([f"class {number}" for number in CLASSES])
    settings = {"ways": 3, "shots": 2, "queries": 1, **options}
    return md.data.class_sampler(ROW_IDS, names, labels=labels, **settings)


def label_counts(episodes):
    counts = np.zeros((7, 3))
    np.add.at(counts, (CLASSES[episodes.query.x[..., 0]], episodes.query.y), 1)
    return counts


@pytest.mark.parametrize("labels", ["fixed", "shuffled"])
@given(seed=st.integers(0, 10_000))
def test_tasks_have_distinct_rows_and_one_class_per_label(labels, seed):
    episodes = sampler(labels, bins=ROW_IDS[:, 0] % 4).sample(jax.random.key(seed), 20)
    chex.assert_shape([episodes.support.y, episodes.support.bins], (20, 6))
    chex.assert_shape(episodes.query.x, (20, 3, 1))
    rows, given_labels, _, bins, *_ = jax.tree.map(lambda *parts: np.hstack(parts), *episodes)
    np.testing.assert_array_equal(bins, rows[..., 0] % 4)
    for task_rows, task_labels in zip(rows[..., 0], given_labels, strict=True):
        assert len(set(task_rows)) == 9
        assert len(set(zip(CLASSES[task_rows], task_labels, strict=True))) == 3
        assert len(set(CLASSES[task_rows])) == len(set(task_labels)) == 3


def test_fixed_labels_never_change_and_every_row_is_drawn():
    episodes = sampler("fixed").sample(KEY, 2000)
    np.testing.assert_array_equal(label_counts(episodes) > 0, np.eye(3)[np.arange(7) % 3])
    assert len(np.unique(episodes.query.x)) == len(np.unique(episodes.support.x)) == len(CLASSES)


def test_a_key_deals_the_classes_into_even_sets():
    used = label_counts(sampler("fixed", key=KEY).sample(KEY, 2000)) > 0
    assert (used.sum(1) == 1).all()
    assert used.sum(0).tolist() == [3, 2, 2]
    assert (used.argmax(1) != np.arange(7) % 3).any()


def test_shuffled_labels_are_even():
    np.testing.assert_allclose(label_counts(sampler("shuffled").sample(KEY, 2000)), 2000 / 7, 0.2)


def test_the_key_alone_decides_the_tasks():
    first, second = sampler("shuffled"), sampler("shuffled")
    other = second.sample(jax.random.key(1), 20)
    chex.assert_trees_all_equal(first.sample(KEY, 5), take(second.sample(KEY, 20), slice(5)))
    assert (other.query.x != second.sample(KEY, 20).query.x).any()


def test_given_label_sets_of_any_sizes_are_kept():
    sets = [[4], [0, 6, 1, 3], [5, 2]]
    named = [[f"class {number}" for number in numbers] for numbers in sets]
    counts = label_counts(sampler(named).sample(KEY, 2000))
    expected = [[2000 / len(members) * (row in members) for members in sets] for row in range(7)]
    np.testing.assert_allclose(counts, expected, rtol=0.15)
    with pytest.raises(md.InputError, match="each of the 7 classes once"):
        sampler([named[0], named[1], named[1]])


def test_samplers_share_one_array_and_keep_to_their_examples():
    x, among = jax.numpy.asarray(ROW_IDS), np.isin(CLASSES, [1, 4, 6])
    pool = md.data.class_sampler(x, CLASSES, ways=2, shots=1, among=among)
    assert pool.x.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    assert set(np.unique(pool.sample(KEY, 500).query.x)) == set(np.flatnonzero(among))


def test_uint8_images_stay_small_and_score_as_their_fractions():
    images = np.random.default_rng(0).integers(256, size=(8, 2, 2, 1), dtype=np.uint8)
    small, scaled = (
        md.data.class_sampler(x, np.arange(8) % 2, ways=2, shots=2).sample(KEY, 3)
        for x in (images, images / 255)
    )
    assert small.query.x.dtype == np.uint8
    built = build(small, ways=2)
    np.testing.assert_allclose(*(md.meta_loss(*built, KEY, e) for e in (small, scaled)), rtol=1e-5)
    scores = (adapted_scores(*built, take(episodes, 0)) for episodes in (small, scaled))
    np.testing.assert_allclose(*scores, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 3}, r"class 0 has 3 examples, but a task needs 4"),
        ({"ways": 8}, "needs 8 classes, but there are 7"),
        ({"bins": [0, 1]}, r"bins has shape \[2\]; expected \[32\]"),
    ],
)
def test_a_pool_that_cannot_serve_is_refused(options, message):
    with pytest.raises(md.InputError, match=message):
        sampler("fixed", **options)
