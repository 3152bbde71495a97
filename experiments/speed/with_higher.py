"""A workload in `higher`, whose examples unroll one task after another."""

import functools
from typing import Any

import higher
import torch

from experiments.speed import torch_networks
from experiments.speed.workloads import INNER_RATE, Workload


def add_meta_gradient(workload: Workload, network: Any, tasks: list[Any]) -> float:
    """Adds the meta-gradient to each parameter's `grad`, task by task, and returns the loss."""
    loss_of, total = torch_networks.loss_for(workload), 0.0
    inner = torch.optim.SGD(network.parameters(), INNER_RATE)
    for support_x, support_y, query_x, query_y in zip(*tasks, strict=True):
        with higher.innerloop_ctx(network, inner, copy_initial_weights=False) as (fast, descent):
            for _ in range(workload.inner_steps):
                descent.step(loss_of(fast(support_x), support_y))
            loss = loss_of(fast(query_x), query_y) / workload.tasks
            loss.backward()
            total += loss.detach()
    return float(total)


prepare = functools.partial(torch_networks.stepper, add_meta_gradient)
accelerator_bytes = torch_networks.accelerator_bytes
