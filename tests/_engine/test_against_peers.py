"""MAML and iMAML beside other programs, from the same weights."""

from importlib.util import find_spec

import chex
import jax
import numpy as np
import pytest
from helpers import KEY, build, in_float64, loss_and_gradient, make_episodes

import metadeconf as md
from experiments.speed import with_metadeconf, with_stock_jax
from experiments.speed.contenders import PYTORCH_PEERS
from experiments.speed.gpt2_adapters import Gpt2Adapters
from experiments.speed.workloads import Convolutional, Dense, Workload

# A mark skips before the costly fixture runs.
with_pytorch = pytest.mark.skipif(not find_spec("torch"), reason='needs pip install ".[peers]"')
WORKLOADS = {
    "mlp": Workload(Dense((8, 8), False), (5,), None, 2, 6, 4),
    "wide mlp with batch norm": Workload(Dense((64, 8), True), (60,), None, 2, 6, 4),
    "pooled": Workload(Convolutional(4, "pool"), (32, 32, 3), 3, 2, 6, 3, inner_steps=2),
    "strided": Workload(Convolutional(6, "stride"), (28, 28, 1), 3, 2, 6, 3, inner_steps=2),
    "lora": Workload(Gpt2Adapters(16, 2, 1, 2, 2, 11, 8), (5,), 3, 2, 6, 3, inner_steps=2),
}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in WORKLOADS]
)
def ours(request):
    workload = WORKLOADS[request.param]
    with jax.enable_x64():
        episodes = in_float64(workload.episodes())
        learner = with_metadeconf.learner_for(workload)
        state = in_float64(md.init(learner, KEY, episodes))
        loss, gradient = loss_and_gradient(learner, state, episodes)
        found = jax.device_get((state.params["weights"], loss, gradient["weights"]))
    return workload, episodes, *found


def test_the_meta_gradient_is_stock_jaxs(ours, float64):
    workload, episodes, weights, loss, gradient = ours
    stock = jax.jit(jax.value_and_grad(with_stock_jax.outer_loss), static_argnums=1)
    base = in_float64(with_stock_jax.frozen_weights(workload))
    chex.assert_trees_all_close(
        (loss, gradient), stock(weights, workload, episodes, base), rtol=1e-7, atol=1e-9
    )


@with_pytorch
@pytest.mark.parametrize("peer", PYTORCH_PEERS.values(), ids=PYTORCH_PEERS)
def test_the_meta_gradient_is_pytorchs(ours, peer):
    module = pytest.importorskip(
        f"experiments.speed.with_{peer.module}", reason='needs pip install ".[peers]"'
    )
    workload, episodes, weights, loss, gradient = ours
    shared = module.torch_networks
    network = shared.network_for(workload, weights)
    tasks = shared.past_frozen_blocks(network, shared.as_columns(episodes))

    their_loss = module.add_meta_gradient(workload, network, tasks)

    assert loss == pytest.approx(their_loss, rel=1e-8)
    in_their_layout = shared.network_for(workload, gradient)
    our_gradient = np.concatenate(
        [weight.detach().ravel() for weight in in_their_layout.parameters()]
    )
    peer_gradient = np.concatenate([weight.grad.ravel() for weight in network.parameters()])
    # Through batch norm, torch.func's second derivative differs from that of all the others.
    inexact = peer.module == "torch_func" and getattr(workload.network, "batch_norm", True)
    assert np.linalg.norm(our_gradient - peer_gradient) < (
        0.05 if inexact else 1e-8
    ) * np.linalg.norm(our_gradient)


@pytest.mark.slow
@pytest.mark.parametrize("solver_steps", [1, 5])
def test_the_implicit_gradient_is_torchopts_far_from_convergence(solver_steps, float64):
    torchopt = pytest.importorskip("torchopt", reason='needs pip install ".[peers]"')
    import torch

    strength, episodes = 2.0, make_episodes(tasks=1, support=6, dtype="f8")
    learner, state = build(episodes, backbone=md.imaml(strength, solver_steps=solver_steps))
    state = in_float64(state)
    leaves, tree = jax.tree.flatten(state.params["weights"])
    start = tuple(torch.tensor(np.array(leaf), requires_grad=True) for leaf in leaves)
    support, query = ((torch.tensor(rows.x[0]), torch.tensor(rows.y[0])) for rows in episodes)

    def error(fast, x, y):
        weights = tree.unflatten(fast)
        for layer in weights["model"].values():
            x = torch.tanh(x @ layer["kernel"] + layer["bias"])
        head = weights["head"]
        return (x @ head["kernel"].reshape(-1, 1) + head["bias"].ravel() - y).square().mean()

    def pulled(fast, start):
        distance = sum(
            (weight - first).square().sum() for weight, first in zip(fast, start, strict=True)
        )
        return error(fast, *support) + strength / 2 * distance

    slope = torch.func.grad(pulled)
    solve = torchopt.linear_solve.solve_cg(maxiter=solver_steps, atol=0, rtol=0)

    @torchopt.diff.implicit.custom_root(slope, argnums=1, solve=solve)
    def adapted(fast, start):
        for _ in range(2):
            fast = tuple(
                weight - 0.1 * way for weight, way in zip(fast, slope(fast, start), strict=True)
            )
        return fast

    peer_loss = error(adapted(tuple(leaf.detach() for leaf in start), start), *query)
    gradient = tree.unflatten(leaf.numpy() for leaf in torch.autograd.grad(peer_loss, start))
    loss, our_gradient = loss_and_gradient(learner, state, episodes)
    chex.assert_trees_all_close(
        (loss, our_gradient["weights"]), (peer_loss.item(), gradient), rtol=1e-6
    )
