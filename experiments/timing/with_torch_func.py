"""A workload in `torch.func`, whose examples write one task and `vmap` it."""

import functools
from typing import Any

from torch import func

from experiments.timing import torch_networks
from experiments.timing.workloads import INNER_RATE, Workload


def add_meta_gradient(workload: Workload, network: Any, tasks: list[Any]) -> float:
    def loss_of(weights: Any, x: Any, y: Any) -> Any:
        return torch_networks.loss_for(workload)(func.functional_call(network, weights, (x,)), y)

    def task_loss(support_x: Any, support_y: Any, query_x: Any, query_y: Any) -> Any:
        fast = dict(network.named_parameters())
        for _ in range(workload.inner_steps):
            gradient = func.grad(loss_of)(fast, support_x, support_y)
            fast = {name: fast[name] - INNER_RATE * gradient[name] for name in fast}
        return loss_of(fast, query_x, query_y)

    loss = func.vmap(task_loss)(*tasks).mean()
    loss.backward()
    return loss.item()


prepare = functools.partial(torch_networks.stepper, add_meta_gradient)
accelerator_bytes = torch_networks.accelerator_bytes
