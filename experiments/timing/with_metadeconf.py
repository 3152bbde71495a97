"""A workload through the public `meta_step`."""

from collections.abc import Callable
from typing import Any

import jax
import optax

import metadeconf as md
from experiments.timing.workloads import INNER_RATE, INNER_STEPS, OUTER_RATE, Dense, Workload


def initial_weights(workload: Workload) -> Any:
    """The weights that every contender starts from, as NumPy arrays."""
    return jax.device_get(_start(workload)[1].params["weights"])


def prepare(workload: Workload, weights: Any) -> Callable[[], float]:
    learner, state = _start(workload)
    state = state.replace(params=state.params | {"weights": jax.device_put(weights)})
    episodes, key = jax.device_put(workload.episodes()), jax.random.key(0)

    def step() -> float:
        nonlocal state
        state, info = jax.block_until_ready(md.meta_step(learner, state, key, episodes))
        return float(info.loss)

    return step


def _start(workload: Workload) -> tuple[md.Learner, md.State]:
    network = workload.network
    learner = md.learner(
        md.models.mlp(network.widths, batch_norm=network.batch_norm)
        if isinstance(network, Dense)
        else md.models.convnet(network.filters, downsample=network.downsample),
        md.regression() if workload.ways is None else md.classification(workload.ways),
        optimizer=optax.adam(OUTER_RATE),
        inner=md.InnerLoop(INNER_STEPS, INNER_RATE),
        transductive=True,
    )
    return learner, md.init(learner, jax.random.key(0), workload.episodes())
