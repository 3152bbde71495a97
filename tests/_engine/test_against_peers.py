"""MAML and iMAML beside other programs, from the same weights."""

import chex
import jax
import numpy as np
import peer_gradients as peers
import pytest
from helpers import in_float64, loss_and_gradient

from experiments.speed import with_stock_jax


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in peers.WORKLOADS]
)
def ours(request):
    with jax.enable_x64():
        learner, state, episodes = peers.maml_problem(peers.WORKLOADS[request.param])
        loss, gradient = loss_and_gradient(learner, state, episodes)
        found = jax.device_get((state.params["weights"], loss, gradient["weights"]))
    return request.param, episodes, *found


def test_the_meta_gradient_is_stock_jaxs(ours, float64):
    name, episodes, weights, loss, gradient = ours
    workload = peers.WORKLOADS[name]
    stock = jax.jit(jax.value_and_grad(with_stock_jax.outer_loss), static_argnums=1)
    base = in_float64(jax.device_get(with_stock_jax.frozen_weights(workload)))
    chex.assert_trees_all_close(
        (loss, gradient), stock(weights, workload, episodes, base), rtol=1e-7, atol=1e-9
    )


def test_the_meta_gradient_is_the_one_that_pytorch_gave(ours):
    name, _, _, loss, gradient = ours
    peer_loss, peer_gradient = peers.recorded(name)
    np.testing.assert_allclose(loss, peer_loss, rtol=1e-9)
    error = np.linalg.norm(peers.flat(gradient) - peer_gradient)
    assert error < 1e-9 * np.linalg.norm(peer_gradient)


@pytest.mark.slow
@pytest.mark.parametrize("solver_steps", peers.SOLVER_STEPS)
def test_the_implicit_gradient_is_torchopts_far_from_convergence(solver_steps, float64):
    loss, gradient = loss_and_gradient(*peers.imaml_problem(solver_steps))
    chex.assert_trees_all_close(
        (loss, peers.flat(gradient["weights"])), peers.recorded(f"imaml {solver_steps}"), rtol=1e-6
    )
