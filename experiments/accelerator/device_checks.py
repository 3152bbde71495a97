"""Checks the core on JAX's default devices against the CPU. It needs no test framework."""

import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import metadeconf as md
from experiments.harness.isolation import in_own_process
from experiments.speed import with_stock_jax
from experiments.speed.with_metadeconf import learner_for
from experiments.speed.workloads import Convolutional, Dense, Workload
from metadeconf._engine.speed.compiling import CompileEffort, Program
from metadeconf._engine.speed.devices import full_precision_matmuls

# The limits on errors are rules of thumb. The first three are relative to the norm of all compared
# values. Even float32 needs slack, since rounding can flip a ReLU or a max pool on another device.
_IN_FLOAT32 = 1e-2
# TF32 keeps 10 bits of a product's inputs. In these small convolutional networks, noise of that
# size in the weights can move the meta-gradient by a fifth, so only gross faults can show.
_IN_TF32, _CONVOLVING_IN_TF32 = 2e-2, 0.5
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
# The interrupted run stops halfway. Any few steps would do.
_RESUMED_STEP, _LAST_STEP = 3, 6
# The limit on the fit's squared error, as a fraction of the error of predicting the support mean.
# The example's noise alone is under 0.01 of that.
_FIT_ERROR = 0.05
# The number of held-out sensors, and of support rows for each. Both are just round numbers.
_NEW_SENSORS, _SHOTS = 10, 10
# The networks are small, since they are checked and not timed.
_DENSE = Workload(Dense((128, 128), True), (64,), None, 3, 5, 5, inner_steps=2)
NETWORKS = {
    "dense": _DENSE,
    **{
        name: Workload(Convolutional(8, name), (16, 16, 3), 3, 3, 6, 6, inner_steps=2)
        for name in ("stride", "pool", "none")
    },
}
_NETWORK_CHECK = "{} network against stock JAX"
# The options of `learner_for` for each method that is checked.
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
# The workloads on which the `task_prior` backbone is checked.
_PRIORS = {
    "task_prior on numbers": _DENSE,
    "task_prior on classes": _DENSE._replace(ways=3, support=6, query=6),
}

# The workload and the learner's options for each run that is stopped and resumed.
_RESUMED: dict[str, tuple[Workload, dict[str, Any]]] = {
    "a convolutional network": (NETWORKS["stride"], {"regularizers": md.query_dropout(0.1)}),
    "task_prior": (_DENSE, {"backbone": md.task_prior()}),
}


class Check(NamedTuple):
    """A measurement of an error, which passes if `measure()` returns at most `limit`."""

    measure: Callable[[], float]
    limit: float


def core() -> dict[str, Check]:
    """Returns checks of meta-gradients, losses and test scores against the CPU, in full float32."""
    return _in_float32(_networks() | _methods())


def precision() -> dict[str, Check]:
    """Returns checks against the CPU at JAX's default matmul precision, which users get."""
    measures = _networks() | _methods("dropout and bins", "ridge") | _priors()
    limits = {
        _NETWORK_CHECK.format(name): _tf32_limit(workload) for name, workload in NETWORKS.items()
    }
    return {name: Check(measure, limits.get(name, _IN_TF32)) for name, measure in measures.items()}


def task_prior() -> dict[str, Check]:
    """Returns checks of the `task_prior` backbone against the CPU, in full float32."""
    return _in_float32(_priors())


def resuming() -> dict[str, Check]:
    """Returns checks that a stopped and resumed run ends with the weights of an unbroken one.

    With deterministic kernels, the two must match exactly.
    """
    return {
        f"{name}, with {kind} kernels": Check(
            functools.partial(_resuming_error, name, xla_flags), limit
        )
        for name, (workload, _) in _RESUMED.items()
        for kind, xla_flags, limit in (
            ("default", "", _tf32_limit(workload)),
            ("deterministic", _DETERMINISTIC, 0),
        )
    }


def fit() -> dict[str, Check]:
    """Returns a check that `auto.fit` predicts far better than each task's support mean."""
    return {"squared error over the support mean's": Check(_fit_error, _FIT_ERROR)}


def _tf32_limit(workload: Workload) -> float:
    """Returns the relative error allowed for a workload when its products may run in TF32."""
    return _CONVOLVING_IN_TF32 if isinstance(workload.network, Convolutional) else _IN_TF32


def _networks() -> dict[str, Callable[[], float]]:
    """Returns a measurement for each of the `NETWORKS`, which compares it with plain JAX."""
    return {
        _NETWORK_CHECK.format(name): functools.partial(_against_stock_jax, workload)
        for name, workload in NETWORKS.items()
    }


def _methods(*names: str) -> dict[str, Callable[[], float]]:
    """Returns a measurement against the CPU for each of the named `METHODS`, or for all."""
    return {
        name: functools.partial(_step_and_score, _DENSE, **METHODS[name])
        for name in names or METHODS
    }


def _priors() -> dict[str, Callable[[], float]]:
    """Returns a measurement against the CPU for `task_prior` on regression and on classes."""
    return {
        name: functools.partial(_step_and_score, workload, backbone=md.task_prior())
        for name, workload in _PRIORS.items()
    }


def _in_float32(measures: dict[str, Callable[[], float]]) -> dict[str, Check]:
    """Turns measurements into checks that run in full float32, with the limit for it."""

    def measured(measure: Callable[[], float]) -> float:
        with full_precision_matmuls():
            return measure()

    return {
        name: Check(functools.partial(measured, measure), _IN_FLOAT32)
        for name, measure in measures.items()
    }


def _against_stock_jax(workload: Workload) -> float:
    """Returns the relative error of the library's meta-gradient against plain JAX on the CPU."""
    learner, episodes, key = learner_for(workload), workload.episodes(), jax.random.key(0)
    state = jax.device_get(md.init(learner, key, episodes))

    def loss(weights: Any) -> jax.Array:
        altered = state.replace(params=state.params | {"weights": weights})
        return md.meta_loss(learner, altered, key, episodes)

    stock = jax.jit(
        jax.grad(lambda weights: with_stock_jax.outer_loss(weights, workload, episodes))
    )
    weights = state.params["weights"]
    library = Program(jax.grad(loss), CompileEffort.STEPS)
    return _error_against_cpu(lambda: library(weights), lambda: stock(weights))


def _step_and_score(workload: Workload, **options: Any) -> float:
    """Returns the relative error of one outer step and an evaluation, against the CPU.

    It compares the update, the loss and the mean score. The optimizer is SGD with a learning rate
    of 1, so that the update is the negative meta-gradient.
    """
    learner, episodes = learner_for(workload, **options), workload.episodes()

    def outcome(devices: Any) -> Any:
        placed_learner = dataclasses.replace(learner, devices=devices, optimizer=optax.sgd(1.0))
        state = md.init(placed_learner, jax.random.key(0), episodes)
        stepped, info = md.meta_step(placed_learner, state, jax.random.key(1), episodes)
        moved = optax.tree.sub(stepped.params, state.params)
        return moved, info.loss, md.evaluate(placed_learner, state, episodes).mean

    return _error_against_cpu(lambda: outcome(tuple(jax.local_devices())), lambda: outcome(None))


def _error_against_cpu(on_device: Callable[[], Any], on_cpu: Callable[[], Any]) -> float:
    """Returns the relative error of `on_device()` against `on_cpu()`, which is run on the CPU."""
    found = on_device()
    with jax.default_device(jax.devices("cpu")[0]):
        return _relative_error(found, on_cpu())


def _relative_error(found: Any, expected: Any) -> float:
    """Returns the Euclidean distance between two pytrees, divided by the norm of `expected`."""
    found, expected = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])
        for tree in (found, expected)
    )
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _resuming_error(name: str, xla_flags: str) -> float:
    """Returns the relative error of a resumed run's change in weights, against an unbroken run's.

    Each call of `md.train` gets a new process, as it would after a real interruption.
    """

    def run(*stops: int) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            return [
                in_own_process(_weight_change, name, xla_flags, folder, stop) for stop in stops
            ][-1]

    with ThreadPoolExecutor() as pool:
        resumed, unbroken = pool.submit(run, _RESUMED_STEP, _LAST_STEP), run(_LAST_STEP)
    return _relative_error(resumed.result(), unbroken)


def _weight_change(name: str, xla_flags: str, folder: str, steps: int) -> Any:
    """Trains up to step `steps`, and returns the change in the weights since initialisation.

    It resumes from any checkpoint in `folder`. Call it in a new process, since XLA reads its flags
    only at start-up.
    """
    os.environ["XLA_FLAGS"] = f"{xla_flags} {os.environ.get('XLA_FLAGS', '')}".strip()
    workload, options = _RESUMED[name]
    learner, episodes = learner_for(workload, **options), workload.episodes()
    key = jax.random.key(0)
    first = md.init(learner, key, episodes)
    last = md.train(learner, [episodes], key=key, steps=steps, state=first, workdir=folder)
    return jax.device_get(optax.tree.sub(last.params, first.params))


def _fit_error() -> float:
    """Returns the default fit's squared error on held-out sensors, over the support mean's."""
    from metadeconf import auto  # The other stages run without its packages.

    table = auto.example().sensors
    is_new = table.sensor.isin(table.sensor.unique()[-_NEW_SENSORS:])
    is_early = table.groupby("sensor").cumcount() < _SHOTS
    support, query = table[is_new & is_early], table[is_new & ~is_early]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        results = auto.fit(table[~is_new], workdir=folder, task="sensor", target="concentration")
        fitted = time.perf_counter()
        predicted = results.predict(support=support, query=query.drop(columns="concentration"))
    truth = query.concentration.to_numpy()
    error = np.square(predicted.prediction.to_numpy() - truth).mean()
    print(
        f"fit took {fitted - started:.0f} s, and predict {time.perf_counter() - fitted:.2f} s. The "
        f"squared error is {error:.1f}.",
        flush=True,
    )
    means = query.sensor.map(support.groupby("sensor").concentration.mean()).to_numpy()
    return float(error / np.square(means - truth).mean())
