import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from helpers import KEY, up_to_second_derivatives
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import metadeconf as md
from metadeconf.models.convolution import on_cpu, on_gpu

LAYOUT = ("NHWC", "HWIO", "NHWC")


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def assert_like_lax(images, kernel, strides, padding, transform=lambda function: function):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=images), generator.normal(size=kernel)

    def derivatives(convolution):
        options = {"window_strides": strides, "padding": padding, "dimension_numbers": LAYOUT}
        function = transform(functools.partial(convolution, **options))
        return jax.jit(functools.partial(up_to_second_derivatives, function))(*inputs)

    with jax.enable_x64():
        chex.assert_trees_all_close(
            *map(derivatives, (md.models.fast_conv, lax.conv_general_dilated)), rtol=1e-8, atol=1e-8
        )


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


PADDINGS = ["SAME", "VALID", ((1, 1), (1, 1)), ((0, 2), (1, 0)), ((3, -1), (-1, 2))]


@given(
    size=pairs(4, 8),
    window=pairs(1, 3),
    strides=pairs(1, 3),
    padding=st.sampled_from(PADDINGS),
    channels=st.sampled_from([3, 5]),
    block=st.sampled_from([1, 10**6]),
)
def test_each_form_matches_lax_up_to_second_derivatives(
    size, window, strides, padding, channels, block
):
    with mock.patch.object(on_cpu, "_BLOCK_VALUES", block):
        assert_like_lax((2, *size, channels), (*window, channels, 6), strides, padding)


@pytest.mark.parametrize("channels", [3, 5])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_bundled_networks_forms_match_lax(channels, stride):
    assert_like_lax((2, 7, 4, channels), (3, 3, channels, 6), (stride, stride), ((1, 1), (1, 1)))


@pytest.mark.parametrize(("padding", "block"), [("SAME", 1), (PADDINGS[-1], 10**6)])
def test_winograd_matches_lax_up_to_second_derivatives(monkeypatch, padding, block):
    for name, value in {"CHANNELS": 1, "SIDE": 1, "BLOCK_VALUES": block}.items():
        monkeypatch.setattr(on_cpu, f"_WINOGRAD_{name}", value)
    monkeypatch.setattr(on_cpu, "patches", None)  # So that no other form can stand in.
    assert_like_lax((2, 7, 5, 3), (3, 3, 3, 2), (1, 1), padding)


def test_winograd_rounds_little_in_float32():
    generator = np.random.default_rng(0)
    images, kernel = generator.normal(size=(1, 12, 12, 64)), generator.normal(size=(3, 3, 64, 64))
    arguments = ((1, 1), "SAME", None, None, LAYOUT)
    found = md.models.fast_conv(jnp.float32(images), jnp.float32(kernel), *arguments)
    with jax.enable_x64():
        exact = np.asarray(lax.conv_general_dilated(images, kernel, *arguments))
    assert np.abs(found - exact).max() < 1e-4 * exact.std()


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (1, 0)])
def test_a_mapped_convolution_matches_lax(axes):
    shapes = [
        (2, 2) * (axis is not None) + (2,) * (axis is None) + rest
        for axis, rest in zip(axes, [(5, 5, 3), (2, 3, 4)], strict=True)
    ]
    assert_like_lax(*shapes, (2, 1), "SAME", lambda function: jax.vmap(function, axes))


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((3, 3), (1, 1), PADDINGS[-1]),
        ((3, 2), (1, 1), "SAME"),
        ((3, 3), (2, 2), PADDINGS[2]),
        ((2, 3), (2, 1), "VALID"),
    ],
)
@pytest.mark.parametrize(("channels", "filters"), [(3, 6), (5, 2)])
def test_a_gpus_forms_match_lax(
    monkeypatch, as_on_a_gpu, window, strides, padding, channels, filters
):
    monkeypatch.setattr(on_gpu, "_PLACES_PER_SUM", 5)
    assert_like_lax(
        (2, 3, 7, 5, channels), (2, *window, channels, filters), strides, padding, jax.vmap
    )


@pytest.mark.parametrize(("inner", "outer"), [((0, 0), (0, None)), ((0, None), (None, 0))])
def test_a_gpus_forms_match_lax_under_two_maps(as_on_a_gpu, inner, outer):
    shapes = [
        (2,) * (2 - axes.count(None)) + rest
        for *axes, rest in zip(inner, outer, [(3, 5, 5, 3), (2, 3, 3, 4)], strict=True)
    ]
    assert_like_lax(*shapes, (2, 1), "SAME", lambda conv: jax.vmap(jax.vmap(conv, inner), outer))


@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (5, 1)])
def test_a_gpu_multiplies_at_the_precision_that_was_asked_for(as_on_a_gpu, channels, stride):
    def total(images, kernel):
        with jax.default_matmul_precision("highest"):
            return md.models.fast_conv(
                images, kernel, (stride, 1), "SAME", None, None, LAYOUT
            ).sum()

    given = np.ones((2, 1, 12, 12, channels), "f4"), np.ones((2, 3, 3, channels, channels), "f4")
    with jax.default_matmul_precision("default"):
        traced = jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1)))).trace(*given)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.dot_general") == text.count("[HIGHEST, HIGHEST]") == 3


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
    assert uses_lax != (fast and jax.default_backend() in ("cpu", "gpu"))
