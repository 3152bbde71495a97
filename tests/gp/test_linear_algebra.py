"""The closed-form heads' factors and solves, against JAX's own."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, build, make_episodes, up_to_second_derivatives

import metadeconf as md
from metadeconf.gp.arrays import inverse_factor
from metadeconf.gp.linear_algebra import solve_symmetric, whitener

CLOSED_FORMS = [md.ridge(), md.mixture(2, 2), md.gaussian_process()]


@pytest.mark.parametrize(
    ("looping", "plain"),
    [
        (lambda a, b: whitener(a) @ b, lambda a, b: jnp.linalg.inv(jnp.linalg.cholesky(a)) @ b),
        (solve_symmetric, jnp.linalg.solve),
    ],
    ids=["whitener", "solve_symmetric"],
)
def test_a_batch_matches_up_to_second_derivatives(looping, plain, float64):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(3, 4, 6)), random.normal(size=(3, 4, 2))

    def derivatives(function):
        batched = jax.vmap(lambda x, y: function(x @ x.T + jnp.eye(4), y))
        return jax.jit(lambda *inputs: up_to_second_derivatives(batched, *inputs))(*inputs)

    chex.assert_trees_all_close(derivatives(looping), derivatives(plain), atol=1e-9)


def step_and_test(backbone, platform):
    episodes = make_episodes()
    learner, state = build(episodes, backbone=backbone, inner=md.InnerLoop())

    def predict(task):
        return md.predict(learner, md.adapt(learner, state, task.support), task.query.x)

    def both(state, episodes):
        return md.meta_step(learner, state, KEY, episodes), jax.vmap(predict)(episodes)

    return jax.jit(both).trace(state, episodes).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("backbone", CLOSED_FORMS, ids=lambda backbone: type(backbone).__name__)
def test_lapack_gets_no_batch_since_two_at_once_can_hang(backbone):
    calls = [line for line in step_and_test(backbone, "cpu").splitlines() if "@lapack_" in line]
    assert {re.search(r'num_batch_dims = "(\d+)"', call)[1] for call in calls} == {"0"}


def test_an_accelerator_gets_the_whole_batch():
    program = step_and_test(md.mixture(2, 2), "tpu")
    factored = re.findall(r"stablehlo\.cholesky.*tensor<(\w+)xf32>", program)
    assert set(factored) == {"3x2x2x2"}


@pytest.mark.parametrize("shape", [(3, 7), (60, 7), (4, 20, 1), (2, 50)])
def test_each_of_numpys_routes_inverts_the_cholesky_factor(shape):
    roots = np.random.default_rng(0).normal(size=(*shape, shape[-1] + 3))
    matrices = roots @ roots.mT
    expected = np.linalg.inv(np.linalg.cholesky(matrices))
    np.testing.assert_allclose(inverse_factor(matrices), expected, atol=1e-10)
