"""MetaMix, query mixup and Channel Shuffle."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import KEY, build, head_of, loss_and_gradient, make_episodes, take
from hypothesis import given
from hypothesis import strategies as st
from reference import cross_entropy, dense, hidden, mse

import metadeconf as md
from metadeconf._engine.encoding import encode_episodes
from metadeconf.base.contexts import Pass, TaskContext

SITES = ("input", "layer1", "features")
KEYS = jax.random.split(KEY, 3000)


def encoded_task(episodes, ways=None):
    objective = md.classification(ways) if ways else md.regression()
    return take(encode_episodes(objective, jax.device_put(episodes)), 0)


def plan_of(part, task, key, step=0, earlier=()):
    return part.plan(task, TaskContext(key, step, SITES, earlier))


@pytest.mark.parametrize("method", [md.metamix, md.query_mixup])
def test_mixing_at_share_one_is_maml(method):
    episodes = make_episodes()
    (loss, gradient), (plain_loss, plain) = (
        loss_and_gradient(*build(episodes, *parts), episodes) for parts in ([method(share=1)], [])
    )
    chex.assert_trees_all_close(
        (loss, gradient["weights"]), (plain_loss, plain["weights"]), atol=1e-6
    )


@pytest.mark.parametrize(
    ("method", "ways"), [(md.metamix, None), (md.metamix, 3), (md.query_mixup, 3)]
)
def test_the_loss_is_that_of_hidden_values_and_labels_mixed_by_some_permutation(method, ways):
    episodes = make_episodes(tasks=1, support=3, query=3, ways=ways, seed=1)
    support, query = take(episodes, 0)
    donors = support if method is md.metamix else query
    learner, state = build(episodes, method(sites="layer1", share=0.3), ways=ways)
    fast = reference.adapted(state.params["weights"], support, loss=cross_entropy if ways else mse)

    def expected(order):
        mixed = 0.3 * hidden(fast, query.x) + 0.7 * hidden(fast, donors.x[order])
        scores = dense(fast["head"], jnp.tanh(dense(fast["model"]["Dense_1"], mixed)))
        if ways:
            return 0.3 * cross_entropy(scores, query.y) + 0.7 * cross_entropy(
                scores, donors.y[order]
            )
        return mse(scores, 0.3 * query.y + 0.7 * donors.y[order])

    possible = np.array([expected(list(order)) for order in itertools.permutations(range(3))])
    drawn = np.array([md.meta_loss(learner, state, key, episodes) for key in KEYS[:60]])
    matches = np.isclose(drawn[:, None], possible, atol=1e-5)
    assert matches.any(axis=1).all()
    assert matches.any(axis=0).all()


@pytest.mark.parametrize("order", [1, -1])
def test_bin_labels_are_mixed_and_not_taken_from_the_mixed_targets(order):
    x = np.ones((1, 1, 1), "f4")
    episodes = md.Episodes(md.Rows(x, -0.9 * x), md.Rows(x, 0.9 * x))
    parts = [md.bins(3, label_range=(-1, 1)), md.metamix(share=0.5)][::order]
    learner, state = build(episodes, *parts, model=md.models.mlp(()), inner=md.InnerLoop(0))
    grid = head_of(state)[0][0]
    expected = grid.mean() ** 2 - jax.nn.log_softmax(grid)[np.array([0, 2])].mean()
    assert md.meta_loss(learner, state, KEY, episodes) == pytest.approx(float(expected), rel=1e-5)


def test_the_share_is_beta_distributed_and_the_site_uniform():
    task = encoded_task(make_episodes())
    plans = jax.jit(jax.vmap(lambda key: plan_of(md.metamix(2.0), task, key)[0]))(KEYS)
    assert (plans.share.mean(), plans.share.var()) == pytest.approx((0.5, 1 / 20), rel=0.06)
    assert [plans.at[site].mean() for site in SITES] == pytest.approx([1 / 3] * 3, abs=0.03)
    assert (sum(plans.at.values()) == 1).all()


@given(st.lists(st.booleans(), min_size=6, max_size=6).filter(any), st.integers(0, 99))
def test_partners_are_real_rows_that_serve_equally_often(mask, seed):
    task = encoded_task(make_episodes(support=6, query=7))
    task = task._replace(support=task.support._replace(mask=jnp.array(mask)))
    partners = plan_of(md.metamix(), task, KEYS[seed])[0].partners["query"]
    uses = np.bincount(partners, minlength=6)
    assert not uses[~np.array(mask)].any()
    assert np.ptp(uses[np.array(mask)]) <= 1


def labelled_task():
    def rows(labels):
        return md.Rows(np.zeros((1, 8, 3), "f4"), np.array([labels]))

    return encoded_task(md.Episodes(rows([0, 1, 2, 3] * 2), rows([3, 3, 2, 2, 1, 1, 0, 0])), 4)


@pytest.mark.parametrize("seed", range(3))
def test_channel_shuffle_passes_one_range_along_one_cycle_in_both_sets(seed):
    part, task = md.channel_shuffle(1.0), labelled_task()
    plan, same = plan_of(part, task, KEYS[seed])
    chex.assert_trees_all_equal(same, task)
    found = []
    for role, rows in task._asdict().items():
        labels = np.asarray(rows.y.argmax(1))
        ranks = np.array([(labels[:row] == label).sum() for row, label in enumerate(labels)])
        values = np.tile((10 * labels + ranks)[:, None], 32)
        after = np.asarray(part.at_site(None, "layer1", values, Pass(role, True, KEY, plan=plan)))
        (channels,) = np.nonzero((after != values).any(0))
        taken = after[:, channels[0]]
        np.testing.assert_array_equal(taken % 10, ranks)
        found.append((channels.tolist(), dict(zip(labels, taken // 10, strict=True))))
    (channels, successor), for_query = found
    assert (channels, successor) == for_query
    assert channels in [[*range(*ends)] for ends in itertools.pairwise([0, 6, 11, 16, 22, 27, 32])]
    assert {0, successor[0], successor[successor[0]], successor[successor[successor[0]]]} == {
        0,
        1,
        2,
        3,
    }


def test_channel_shuffle_waits_for_its_step_and_metamix_follows_it_to_its_site():
    task = labelled_task()

    @jax.jit
    def plans(step):
        def both(key):
            first, second = jax.random.split(key)
            shuffle = plan_of(md.channel_shuffle(start_step=5), task, first, step)[0]
            return shuffle.at["layer1"], plan_of(md.metamix(), task, second, step, (shuffle,))[0].at

        return jax.vmap(both)(KEYS)

    assert not plans(4)[0].any()
    shuffled, mixed_at = plans(5)
    assert shuffled.mean() == pytest.approx(0.5, abs=0.03)
    assert mixed_at["layer1"][shuffled].all()
    assert mixed_at["input"][~shuffled].mean() == pytest.approx(1 / 3, abs=0.04)


@pytest.mark.parametrize("backbone", [md.maml(), md.anil()], ids=["maml", "anil"])
@pytest.mark.parametrize("site", ["input", "layer1", "features"])
@pytest.mark.slow
def test_metamix_partners_run_under_the_query_passs_mask(site, backbone):
    """A row that is mixed with its own copy is unchanged only if both had the same mask."""
    rows = make_episodes(support=1).support
    episodes, losses = md.Episodes(rows, rows), []
    for share in (0.3, 1.0):
        parts = md.query_dropout(0.5), md.metamix(sites=site, share=share)
        built = build(episodes, *parts, backbone=backbone)
        losses.append(md.meta_loss(*built, KEY, episodes))
    np.testing.assert_allclose(*losses, rtol=1e-5)
