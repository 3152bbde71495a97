"""A workload through the public `meta_step`."""

from collections.abc import Callable
from typing import Any

import jax
import optax

import metadeconf as md
from experiments.timing.workloads import INNER_RATE, INNER_STEPS, OUTER_RATE, Dense, Workload
from metadeconf.parts import Backbone

# These take one pass of the body for each set of rows, where MAML takes one for each inner step.
HEAD_ONLY_BACKBONES = {"anil": md.anil(), "protonet": md.protonet(), "ridge": md.ridge()}


def initial_weights(workload: Workload) -> Any:
    """The weights that every contender starts from, as NumPy arrays."""
    return jax.device_get(_start(workload, md.maml())[1].params["weights"])


def prepare(workload: Workload, weights: Any) -> Callable[[], float]:
    learner, state = _start(workload, md.maml())
    state = state.replace(params=state.params | {"weights": jax.device_put(weights)})
    return _stepper(workload, learner, state)


def prepare_backbone(workload: Workload, name: str) -> Callable[[], float]:
    return _stepper(workload, *_start(workload, HEAD_ONLY_BACKBONES[name]))


def _stepper(workload: Workload, learner: md.Learner, state: md.State) -> Callable[[], float]:
    episodes, key = jax.device_put(workload.episodes()), jax.random.key(0)

    def step() -> float:
        nonlocal state
        state, info = jax.block_until_ready(md.meta_step(learner, state, key, episodes))
        return float(info.loss)

    return step


def learner_for(workload: Workload, backbone: Backbone) -> md.Learner:
    network = workload.network
    return md.learner(
        md.models.mlp(network.widths, batch_norm=network.batch_norm)
        if isinstance(network, Dense)
        else md.models.convnet(network.filters, downsample=network.downsample),
        md.regression() if workload.ways is None else md.classification(workload.ways),
        backbone=backbone,
        optimizer=optax.adam(OUTER_RATE),
        inner=md.InnerLoop(INNER_STEPS, INNER_RATE),
        transductive=True,
    )


def _start(workload: Workload, backbone: Backbone) -> tuple[md.Learner, md.State]:
    learner = learner_for(workload, backbone)
    return learner, md.init(learner, jax.random.key(0), workload.episodes())
