"""A workload in `torch.func`, whose examples write one task and `vmap` it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import func

from experiments.speed import torch_networks
from experiments.speed.workloads import INNER_RATE, Workload


def outer_loss(workload: Workload, network: Any, weights: Any, tasks: list[Any]) -> Any:
    """Returns the mean query loss over the tasks, each after its inner loop."""

    def loss_of(weights: Any, x: Any, y: Any) -> Any:
        return torch_networks.loss_for(workload)(func.functional_call(network, weights, (x,)), y)

    def task_loss(support_x: Any, support_y: Any, query_x: Any, query_y: Any) -> Any:
        fast = weights
        for _ in range(workload.inner_steps):
            gradient = func.grad(loss_of)(fast, support_x, support_y)
            fast = {name: fast[name] - INNER_RATE * gradient[name] for name in fast}
        return loss_of(fast, query_x, query_y)

    return func.vmap(task_loss)(*tasks).mean()


def add_meta_gradient(workload: Workload, network: Any, tasks: list[Any]) -> float:
    """Adds the meta-gradient to each parameter's `grad`, and returns the outer loss."""
    loss = outer_loss(workload, network, dict(network.named_parameters()), tasks)
    loss.backward()
    return loss.item()


def prepare(workload: Workload, weights: Any, compiled: bool = False) -> Callable[[int], float]:
    """Returns a function that takes a given number of outer steps, and returns the last loss.

    With `compiled`, the whole meta-gradient is one graph, since `torch.compile` cannot run a
    second backward pass.
    """

    @functools.cache
    def program(network: Any) -> Any:
        loss = functools.partial(outer_loss, workload, network)
        return torch.compile(func.grad_and_value(loss), fullgraph=True)

    def add_compiled(_: Workload, network: Any, tasks: list[Any]) -> float:
        named = dict(network.named_parameters())
        with torch.no_grad():
            gradient, loss = program(network)(named, tasks)
        for name, weight in named.items():
            weight.grad = gradient[name]
        return loss.item()

    return torch_networks.stepper(
        add_compiled if compiled else add_meta_gradient, workload, weights
    )


accelerator_bytes = torch_networks.accelerator_bytes
