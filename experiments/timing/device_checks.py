"""Checks the core on JAX's default devices against the CPU. It needs no test framework."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

import metadeconf as md
from experiments.timing import jax_machine, with_stock_jax
from experiments.timing.with_metadeconf import learner_for
from experiments.timing.workloads import Convolutional, Dense, Workload

# Of the whole vector's norm. A float32 ReLU or pool may switch on another device.
TOLERANCE = 1e-2
_DENSE = Workload(Dense((128, 128), True), (64,), None, 3, 5, 5, inner_steps=2)
NETWORKS = {
    "dense": _DENSE,
    **{
        name: Workload(Convolutional(8, name), (16, 16, 3), 3, 3, 6, 6, inner_steps=2)
        for name in ("stride", "pool", "none")
    },
}
METHODS: dict[str, dict[str, Any]] = {
    "dropout and bins": {
        "regularizers": (md.query_dropout(0.1), md.bins(3, label_range=(-1, 1))),
        "multi_step": True,
    },
    "metamix with remat": {"regularizers": md.metamix(), "remat": True},
    **{
        part.__name__: {"backbone": part()}
        for part in (md.anil, md.meta_sgd, md.t_net, md.ridge, md.mixture)
    },
}


def differences() -> Iterator[tuple[str, float]]:
    """Each check's name, and how far its results lie from the CPU's, as a share of their norm."""
    for name, workload in NETWORKS.items():
        yield f"{name} network against stock JAX", _against_stock_jax(workload)
    for name, options in METHODS.items():
        yield name, _step_and_score(learner_for(_DENSE, **options))


def _against_stock_jax(workload: Workload) -> float:
    learner, episodes, key = learner_for(workload), workload.episodes(), jax.random.key(0)
    state = jax.device_get(md.init(learner, key, episodes))

    def loss(weights: Any) -> jax.Array:
        altered = state.replace(params=state.params | {"weights": weights})
        return md.meta_loss(learner, altered, key, episodes)

    stock = jax.jit(
        jax.grad(lambda weights: with_stock_jax.outer_loss(weights, workload, episodes))
    )
    weights = state.params["weights"]
    return _difference(lambda: jax.grad(loss)(weights), lambda: stock(weights))


def _step_and_score(learner: md.Learner) -> float:
    episodes = _DENSE.episodes()

    def outcome(devices: Any) -> Any:
        own = dataclasses.replace(learner, devices=devices, optimizer=optax.sgd(1.0))
        state = md.init(own, jax.random.key(0), episodes)
        stepped, info = md.meta_step(own, state, jax.random.key(1), episodes)
        moved = optax.tree.sub(stepped.params, state.params)
        return moved, info.loss, md.evaluate(own, state, episodes).mean

    return _difference(lambda: outcome(tuple(jax.local_devices())), lambda: outcome(None))


def _difference(here: Callable[[], Any], on_cpu: Callable[[], Any]) -> float:
    def flat(tree: Any) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])

    with jax_machine.in_float32():
        found = flat(here())
    with jax.default_device(jax.devices("cpu")[0]):
        expected = flat(on_cpu())
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
