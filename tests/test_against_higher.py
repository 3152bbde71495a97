"""MAML beside PyTorch's `higher`, from the same weights."""

import jax
import numpy as np
import pytest
from helpers import KEY, in_float64, loss_and_gradient

import metadeconf as md
from experiments.timing import with_metadeconf
from experiments.timing.workloads import Convolutional, Dense, Workload

with_higher = pytest.importorskip(
    "experiments.timing.with_higher", reason='needs pip install ".[peers]"'
)

WORKLOADS = {
    "mlp": Workload(Dense((8, 8), False), (5,), None, 2, 6, 4),
    "mlp with batch norm": Workload(Dense((8, 8), True), (5,), None, 2, 6, 4),
    "pooled": Workload(Convolutional(4, "pool"), (32, 32, 3), 3, 2, 6, 3),
    "strided": Workload(Convolutional(4, "stride"), (28, 28, 1), 3, 2, 6, 3),
}


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_the_meta_gradient_is_highers(workload, float64):
    episodes = in_float64(workload.episodes())
    learner = with_metadeconf.learner_for(workload, md.maml())
    state = in_float64(md.init(learner, KEY, episodes))
    loss, gradient = jax.device_get(loss_and_gradient(learner, state, episodes))

    network = with_higher.network_for(workload, jax.device_get(state.params["weights"]))
    their_loss = with_higher.add_meta_gradient(workload, network, with_higher.as_tasks(episodes))

    assert loss == pytest.approx(their_loss, rel=1e-8)
    in_their_layout = with_higher.network_for(workload, gradient["weights"])
    for ours, theirs in zip(in_their_layout.parameters(), network.parameters(), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs.grad, rtol=1e-7, atol=1e-9)


def test_the_timed_steps_are_the_same():
    workload = WORKLOADS["mlp with batch norm"]
    weights = with_metadeconf.initial_weights(workload)
    ours, theirs = (module.prepare(workload, weights) for module in (with_metadeconf, with_higher))
    assert [ours(), ours()] == pytest.approx([theirs(), theirs()], rel=1e-3)
