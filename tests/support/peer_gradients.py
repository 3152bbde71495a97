"""Small MAML and iMAML problems, and the losses and meta-gradients that PyTorch libraries give.

With the extra `peers` installed, running this file records them again. It also checks that higher,
TorchOpt and `torch.func` agree with each other, so one record of MAML stands for all three.
"""

from pathlib import Path

import jax
import numpy as np
import records
from helpers import KEY, build, in_float64, make_episodes

import metadeconf as md
from experiments.speed import with_metadeconf
from experiments.speed.contenders import PYTORCH_PEERS
from experiments.speed.gpt2_adapters import Gpt2Adapters
from experiments.speed.workloads import Convolutional, Dense, Workload

RECORDED = Path(__file__).with_suffix(".npz")
WORKLOADS = {
    "mlp": Workload(Dense((8, 8), False), (5,), None, 2, 6, 4),
    "wide mlp with batch norm": Workload(Dense((64, 8), True), (60,), None, 2, 6, 4),
    "pooled": Workload(Convolutional(4, "pool"), (32, 32, 3), 3, 2, 6, 3, inner_steps=2),
    "strided": Workload(Convolutional(6, "stride"), (28, 28, 1), 3, 2, 6, 3, inner_steps=2),
    "lora": Workload(Gpt2Adapters(16, 2, 1, 2, 2, 11, 8), (5,), 3, 2, 6, 3, inner_steps=2),
}
SOLVER_STEPS = (1, 5)
STRENGTH = 2.0  # The weight of iMAML's pull towards the initial weights.


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def with_seeded_weights(state):
    """Draws the weights with NumPy, since JAX's and Flax's draws change with their versions."""
    generator = np.random.default_rng(0)

    def draw(path, leaf):
        if path[-1].key in ("scale", "bias"):
            return generator.normal(path[-1].key == "scale", 0.1, leaf.shape)
        return generator.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape)

    weights = jax.tree.map_with_path(draw, state.params["weights"])
    return in_float64(state.replace(params=state.params | {"weights": weights}))


def maml_problem(workload):
    """Returns the learner, its state and a batch. JAX must be set to float64."""
    learner, episodes = with_metadeconf.learner_for(workload), in_float64(workload.episodes())
    return learner, with_seeded_weights(md.init(learner, KEY, episodes)), episodes


def imaml_problem(solver_steps):
    """Returns the learner, its state and a batch of one task. JAX must be set to float64."""
    episodes = make_episodes(tasks=1, support=6, dtype="f8")
    learner, state = build(episodes, backbone=md.imaml(STRENGTH, solver_steps=solver_steps))
    return learner, with_seeded_weights(state), episodes


def recorded(name):
    """Returns the recorded loss, and the meta-gradient in the order of `flat`."""
    numbers = records.read_array(RECORDED, name)
    return numbers[0], numbers[1:]


def maml_by_peer(peer, workload, weights, episodes):
    """Returns a peer's loss, and its meta-gradient in the order of `flat`."""
    module = peer.imported()
    networks = module.torch_networks
    network = networks.network_for(workload, weights)
    tasks = networks.past_frozen_blocks(network, networks.as_columns(episodes))
    loss = module.add_meta_gradient(workload, network, tasks)
    gradient = flat([weight.grad.numpy() for weight in network.parameters()])
    # A network whose weights are their own positions shows where PyTorch's layout puts each.
    counter = iter(range(len(flat(weights))))
    positions = jax.tree.map(
        lambda leaf: np.fromiter(counter, float, leaf.size).reshape(leaf.shape), weights
    )
    numbered = networks.network_for(workload, positions)
    order = flat([weight.detach().numpy() for weight in numbered.parameters()])
    np.testing.assert_array_equal(np.sort(order), flat(positions))
    return loss, gradient[np.argsort(order)]


def maml_by_all_peers(workload):
    """Returns higher's loss and meta-gradient, after checking the other peers against them."""
    _, state, episodes = maml_problem(workload)
    weights = jax.device_get(state.params["weights"])
    results = {
        name: maml_by_peer(peer, workload, weights, episodes)
        for name, peer in PYTORCH_PEERS.items()
    }
    loss, gradient = results.pop("higher")
    for name, (other_loss, other_gradient) in results.items():
        np.testing.assert_allclose(other_loss, loss, rtol=1e-10, err_msg=name)
        # Through batch norm, torch.func's second derivative differs from that of all the others.
        is_inexact = name == "torch.func" and getattr(workload.network, "batch_norm", True)
        error = np.linalg.norm(other_gradient - gradient) / np.linalg.norm(gradient)
        assert error < (0.05 if is_inexact else 1e-10), (name, workload, error)
    return loss, gradient


def imaml_by_torchopt(solver_steps):
    """Returns TorchOpt's loss, and its implicit gradient in the order of `flat`."""
    import torch
    import torchopt

    _, state, episodes = imaml_problem(solver_steps)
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
        return error(fast, *support) + STRENGTH / 2 * distance

    slope = torch.func.grad(pulled)
    solve = torchopt.linear_solve.solve_cg(maxiter=solver_steps, atol=0, rtol=0)

    @torchopt.diff.implicit.custom_root(slope, argnums=1, solve=solve)
    def adapted(fast, start):
        for _ in range(2):
            fast = tuple(
                weight - 0.1 * way for weight, way in zip(fast, slope(fast, start), strict=True)
            )
        return fast

    loss = error(adapted(tuple(leaf.detach() for leaf in start), start), *query)
    return loss.item(), flat([leaf.numpy() for leaf in torch.autograd.grad(loss, start)])


if __name__ == "__main__":
    with jax.enable_x64():
        outputs = {name: maml_by_all_peers(workload) for name, workload in WORKLOADS.items()}
        outputs |= {f"imaml {steps}": imaml_by_torchopt(steps) for steps in SOLVER_STEPS}
    arrays = {name: flat(output) for name, output in outputs.items()}
    records.write_arrays(RECORDED, arrays, "torch", "higher", "torchopt")
