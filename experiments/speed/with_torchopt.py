"""A workload in TorchOpt, whose examples adapt a module in place and then restore it."""

import functools
from typing import Any

import torchopt

from experiments.speed import torch_networks
from experiments.speed.workloads import INNER_RATE, Workload


def add_meta_gradient(workload: Workload, network: Any, tasks: list[Any]) -> float:
    """Adds the meta-gradient to each parameter's `grad`, task by task, and returns the loss."""
    loss_of, total = torch_networks.loss_for(workload), 0.0
    inner = torchopt.MetaSGD(network, INNER_RATE)
    initial = [(owner, torchopt.extract_state_dict(owner)) for owner in (network, inner)]
    for support_x, support_y, query_x, query_y in zip(*tasks, strict=True):
        for _ in range(workload.inner_steps):
            inner.step(loss_of(network(support_x), support_y))
        loss = loss_of(network(query_x), query_y) / workload.tasks
        loss.backward()
        total += loss.detach()
        for owner, state in initial:
            torchopt.recover_state_dict(owner, state)
    return float(total)


prepare = functools.partial(torch_networks.stepper, add_meta_gradient)
accelerator_bytes = torch_networks.accelerator_bytes
