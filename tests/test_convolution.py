import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from helpers import KEY, in_float64, make_episodes
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import metadeconf as md
from metadeconf.models.convolution import patch_conv
from metadeconf.models.layers import max_pool

LAYOUT = ("NHWC", "HWIO", "NHWC")


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def up_to_second_derivatives(function, *inputs):
    def scalar(*inputs):
        return jnp.sum(jnp.sin(function(*inputs)))

    gradient = jax.grad(scalar, range(len(inputs)))

    def gradient_size(*inputs):
        return sum(jnp.sum(leaf**2) for leaf in gradient(*inputs))

    return (
        function(*inputs),
        gradient(*inputs),
        jax.grad(gradient_size, range(len(inputs)))(*inputs),
    )


@given(
    size=pairs(3, 8),
    window=pairs(1, 3),
    strides=pairs(1, 3),
    padding=st.sampled_from(["SAME", "VALID", ((1, 1), (1, 1)), ((0, 2), (1, 0))]),
)
def test_patches_match_lax_up_to_second_derivatives(size, window, strides, padding):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(2, *size, 3)), generator.normal(size=(*window, 3, 4))

    def by_lax(images, kernel):
        return lax.conv_general_dilated(images, kernel, strides, padding, dimension_numbers=LAYOUT)

    def by_patches(images, kernel):
        return patch_conv(images, kernel, strides, padding)

    with jax.enable_x64():
        derive = jax.jit(up_to_second_derivatives, static_argnums=0)
        chex.assert_trees_all_close(
            derive(by_patches, *inputs), derive(by_lax, *inputs), rtol=1e-9, atol=1e-9
        )


@pytest.mark.parametrize(
    ("options", "fast"),
    [
        ({"kernel_size": (3, 3), "strides": 2, "padding": 1}, True),
        ({"kernel_size": (3, 2), "padding": "CIRCULAR"}, True),
        ({"kernel_size": (3, 3), "kernel_dilation": 2}, False),
        ({"kernel_size": (3, 3), "feature_group_count": 2}, False),
        ({"kernel_size": (3,)}, False),
    ],
)
def test_fast_conv_stands_in_for_any_flax_convolution(options, fast):
    x = jax.random.normal(KEY, (2, 6, 6, 4))
    stock, ours = (
        nn.Conv(4, **options),
        nn.Conv(4, **options, conv_general_dilated=md.models.fast_conv),
    )
    weights = stock.init(KEY, x)
    np.testing.assert_allclose(ours.apply(weights, x), stock.apply(weights, x), atol=1e-5)
    uses_lax = "conv_general_dilated" in str(jax.make_jaxpr(ours.apply)(weights, x))
    assert uses_lax != (fast and jax.default_backend() == "cpu")


def test_max_pool_matches_flax_on_odd_sizes():
    x = jax.random.normal(KEY, (2, 7, 4, 3))
    np.testing.assert_array_equal(max_pool(x), nn.max_pool(x, (2, 2), (2, 2)))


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
