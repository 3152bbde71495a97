import functools

import chex
import jax
import numpy as np
import pytest
from flax import linen as nn
from helpers import KEY, in_float64, loss_and_gradient, make_episodes, up_to_second_derivatives

import metadeconf as md
from metadeconf._engine.speed import unrolling
from metadeconf.models import first_block
from metadeconf.models.pooling import max_pool


@pytest.mark.parametrize("transform", [lambda function: function, jax.vmap])
def test_max_pool_matches_flax_on_odd_sizes_up_to_second_derivatives(transform):
    x = jax.random.normal(KEY, (2, 2, 7, 4, 3))
    x = x if transform is jax.vmap else x[0]
    pools = (max_pool, lambda x: nn.max_pool(x, (2, 2), (2, 2)))
    derivatives = jax.jit(up_to_second_derivatives, static_argnums=0)
    ours, stock = (derivatives(transform(pool), x) for pool in pools)
    chex.assert_trees_all_close(ours, stock, atol=1e-6)


class Plain(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(3, (3, 3), padding=1, use_bias=False)(x)
        x = nn.max_pool(nn.BatchNorm(use_running_average=False)(x), (2, 2), (2, 2))
        return jax.lax.collapse(nn.relu(x), 1)


POOLED = md.models.convnet(3, downsample="pool", blocks=1)


def with_scales_of_each_sign(learner, episodes):
    state = in_float64(jax.device_get(md.init(learner, KEY, episodes)))
    state.params["weights"]["model"]["BatchNorm_0"]["scale"] = np.array([-0.7, 0.0, 1.2])
    return state


def meta_gradient(model):
    episodes = make_episodes(tasks=2, row=(5, 4, 1), ways=2, dtype="f8")
    learner = md.learner(model, md.classification(2), inner=md.InnerLoop(2, 0.1))
    return loss_and_gradient(learner, with_scales_of_each_sign(learner, episodes), episodes)


def gradients_at_weights_and_images(model, regularizers):
    support, query = make_episodes(tasks=1, row=(6, 4, 3), ways=2, dtype="f8")
    # One image is blank, and one is padding.
    support.x[:, 0] = 0
    support = support._replace(mask=np.arange(support.x.shape[1])[None] != 1)
    options = {"inner": md.InnerLoop(1, 0.1), "regularizers": regularizers}
    learner = md.learner(model, md.classification(2), **options)
    state = with_scales_of_each_sign(learner, md.Episodes(support, query))

    def loss(params, x):
        episodes = md.Episodes(support._replace(x=x), query)
        return md.meta_loss(learner, state.replace(params=params), KEY, episodes)

    return jax.jit(jax.value_and_grad(loss, (0, 1)))(state.params, support.x)


@functools.cache
def of_plain(outcome, *arguments):
    """Computes an outcome of the plain network once, for all the cases that compare with it."""
    return outcome(Plain(), *arguments)


@pytest.mark.parametrize("schedule", [(0, 0), (0, 10**6)], ids=["recomputed", "unrolled"])
@pytest.mark.slow
def test_pooling_first_gives_the_plain_meta_gradient_whatever_the_scales_sign(
    schedule, float64, monkeypatch
):
    plain = of_plain(meta_gradient)
    monkeypatch.setattr(unrolling, "_SMALL", schedule[0])
    monkeypatch.setattr(unrolling, "_LARGE", schedule[1])
    chex.assert_trees_all_close(meta_gradient(POOLED), plain, rtol=1e-8, atol=1e-10)


def test_the_pooled_network_is_the_same_outside_a_learner():
    x = jax.random.normal(KEY, (2, 5, 4, 1))
    variables = Plain().init(KEY, x)
    ours, plain = (network.apply(variables, x, mutable=True)[0] for network in (POOLED, Plain()))
    np.testing.assert_allclose(ours, plain, atol=1e-6)


def test_a_pooled_step_in_float32_agrees_with_float64():
    """Pooling by `jnp.max` gives NaN here, when rounding makes the maximum match no entry."""
    episodes = make_episodes(tasks=2, row=(32, 32, 3), ways=3)
    model = md.models.convnet(4, downsample="pool")
    learner = md.learner(model, md.classification(3), inner=md.InnerLoop(2), transductive=True)
    state = md.init(learner, KEY, episodes)
    found = float(md.meta_loss(learner, state, KEY, episodes))
    with jax.enable_x64():
        expected = float(md.meta_loss(learner, in_float64(state), KEY, episodes))
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("block_values", "regularizers"),
    [(10**6, ()), (100, ()), (10**6, (md.meta_dropout(),))],
    ids=["whole", "in blocks", "altered outputs"],
)
@pytest.mark.slow
def test_the_first_blocks_route_gives_the_plain_gradients_at_weights_and_images(
    block_values, regularizers, float64, monkeypatch
):
    plain = of_plain(gradients_at_weights_and_images, regularizers)
    monkeypatch.setattr(first_block, "_BLOCK_VALUES", block_values)
    ours = gradients_at_weights_and_images(POOLED, regularizers)
    chex.assert_trees_all_close(ours, plain, rtol=1e-7, atol=1e-9)
