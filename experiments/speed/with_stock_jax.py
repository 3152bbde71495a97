"""A workload as the obvious JAX program: `vmap` over tasks, and `lax`'s own layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import metadeconf as md
from experiments.speed import jax_machine, stock_gpt2
from experiments.speed.gpt2_adapters import Gpt2Adapters
from experiments.speed.workloads import (
    BLOCKS,
    INNER_RATE,
    OUTER_RATE,
    Dense,
    Transformer,
    Workload,
)
from metadeconf._engine.speed.devices import full_precision_matmuls

accelerator_bytes = jax_machine.accelerator_bytes


def prepare(workload: Workload, weights: Any) -> Callable[[int], float]:
    """Returns a function that takes a given number of outer steps, and returns the last loss."""
    state, update = trainer(workload, weights)
    episodes, base = jax.device_put(workload.episodes()), frozen_weights(workload)

    def take_steps(count: int) -> float:
        nonlocal state
        with full_precision_matmuls():
            for _ in range(count):
                state, loss = update(state, episodes, base)
        return float(loss)

    return take_steps


def trainer(workload: Workload, weights: Any) -> tuple[Any, Callable[..., Any]]:
    """Returns the initial state of training, and a jitted outer step.

    The step takes a state, a batch and any `frozen_weights`. It returns the next state and a loss.
    """
    optimizer = optax.adam(OUTER_RATE)

    @jax.jit
    def update(state: Any, episodes: md.Episodes, base: Any = None) -> tuple[Any, jax.Array]:
        weights, optimizer_state = state
        loss, gradient = jax.value_and_grad(outer_loss)(weights, workload, episodes, base)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(weights, updates), optimizer_state), loss

    return jax.device_put((weights, optimizer.init(weights))), update


def frozen_weights(workload: Workload) -> Any:
    """Returns GPT-2's frozen weights, the `base` of `outer_loss`, or None for other networks."""
    network = workload.network
    return network.base(jax.device_put) if isinstance(network, Gpt2Adapters) else None


def outer_loss(
    weights: Any, workload: Workload, episodes: md.Episodes, base: Any = None
) -> jax.Array:
    """Returns the mean query loss over the tasks, each after its inner loop."""

    def task_loss(task: md.Episodes) -> jax.Array:
        if isinstance(network := workload.network, Gpt2Adapters):
            task = md.Episodes._make(
                rows._replace(x=stock_gpt2.frozen_states(network, base, rows.x["ids"]))
                for rows in task
            )
        return loss_of(adapted(weights, workload, task.support, base), workload, task.query, base)

    return jax.vmap(task_loss)(episodes).mean()


def adapted(weights: Any, workload: Workload, support: md.Rows, base: Any = None) -> Any:
    """Returns the weights after the inner loop's gradient steps on one task's support set."""
    for _ in range(workload.inner_steps):
        gradient = jax.grad(loss_of)(weights, workload, support, base)
        weights = optax.tree.add_scale(weights, -INNER_RATE, gradient)
    return weights


def loss_of(weights: Any, workload: Workload, rows: md.Rows, base: Any = None) -> jax.Array:
    """Returns the mean squared error or cross-entropy on one task's rows."""
    scores = scores_of(weights, workload, rows.x, base)
    if workload.ways is None:
        return jnp.square(scores - rows.y).mean()
    return optax.softmax_cross_entropy_with_integer_labels(scores, rows.y).mean()


def scores_of(weights: Any, workload: Workload, x: Any, base: Any = None) -> jax.Array:
    """Returns the network's outputs: predictions for regression, and logits for classes."""
    head = weights["head"]
    return _features(workload, weights["model"], x, base) @ head["kernel"] + head["bias"]


def _features(workload: Workload, model: Any, x: jax.Array, base: Any) -> jax.Array:
    """Runs the network up to its head, with the weights in `model`."""

    def normalised(x: jax.Array, index: int) -> jax.Array:
        norm = model[f"BatchNorm_{index}"]
        return jax.nn.standardize(x, tuple(range(x.ndim - 1))) * norm["scale"] + norm["bias"]

    network = workload.network
    if isinstance(network, Gpt2Adapters):
        return stock_gpt2.features(network, base, model, x)
    if isinstance(network, Transformer):
        return network.module().apply({"params": model}, x)  # type: ignore[return-value]
    if isinstance(network, Dense):
        for index in range(len(network.widths)):
            layer = model[f"Dense_{index}"]
            x = x @ layer["kernel"]
            x = nn.relu(normalised(x, index) if network.batch_norm else x + layer["bias"])
        return x
    strides = (2, 2) if network.downsample == "stride" else (1, 1)
    for index in range(BLOCKS):
        kernel, layout = model[f"Conv_{index}"]["kernel"], ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, strides, [(1, 1)] * 2, dimension_numbers=layout)
        x = normalised(x, index)
        x = nn.relu(nn.max_pool(x, (2, 2), (2, 2)) if network.downsample == "pool" else x)
    return x.mean((1, 2)) if network.downsample == "none" else jax.lax.collapse(x, 1)
