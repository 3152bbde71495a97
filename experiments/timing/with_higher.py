"""A workload in PyTorch on the CPU, with `higher`'s differentiable inner loop."""

from collections.abc import Callable
from typing import Any

import higher
import numpy as np
import torch
from torch import nn

from experiments.timing.workloads import INNER_RATE, INNER_STEPS, OUTER_RATE, Dense, Workload


def prepare(workload: Workload, weights: Any) -> Callable[[], float]:
    network = _network(workload, weights)
    loss_of = nn.functional.mse_loss if workload.ways is None else nn.functional.cross_entropy
    inner = torch.optim.SGD(network.parameters(), INNER_RATE)
    outer = torch.optim.Adam(network.parameters(), OUTER_RATE)
    columns = [
        _tensor(array)
        for rows in workload.episodes()
        for array in (np.moveaxis(rows.x, -1, 2), rows.y)
    ]

    def step() -> float:
        outer.zero_grad()
        total = 0.0
        for support_x, support_y, query_x, query_y in zip(*columns, strict=True):
            with higher.innerloop_ctx(network, inner, copy_initial_weights=False) as (
                fast,
                descent,
            ):
                for _ in range(INNER_STEPS):
                    descent.step(loss_of(fast(support_x), support_y))
                loss = loss_of(fast(query_x), query_y) / workload.tasks
                loss.backward()
                total += loss.item()
        outer.step()
        return total

    return step


def _network(workload: Workload, weights: Any) -> Any:
    """The same network with the same weights. Batch norm starts at scale 1 and shift 0 in both."""
    model, shape, layers = weights["model"], workload.network, []
    head = weights["head"]["kernel"]
    if isinstance(shape, Dense):
        for index, width in enumerate(shape.widths):
            layers.append(_linear(**model[f"Dense_{index}"]))
            if shape.batch_norm:
                layers.append(nn.BatchNorm1d(width, track_running_stats=False))
            layers.append(nn.ReLU())
    else:
        pooled, stride = shape.downsample == "pool", 2 if shape.downsample == "stride" else 1
        for index in range(4):
            kernel = model[f"Conv_{index}"]["kernel"]
            conv = nn.Conv2d(kernel.shape[2], shape.filters, 3, stride, padding=1, bias=False)
            conv.weight.data = _tensor(kernel.transpose(3, 2, 0, 1))
            layers += [conv, nn.BatchNorm2d(shape.filters, track_running_stats=False)]
            layers += [nn.MaxPool2d(2), nn.ReLU()] if pooled else [nn.ReLU()]
        if shape.downsample == "none":
            layers.append(nn.AdaptiveAvgPool2d(1))
        layers.append(nn.Flatten())
        # PyTorch flattens channels first.
        head = head.reshape(-1, shape.filters, head.shape[1]).swapaxes(0, 1).reshape(head.shape)
    return nn.Sequential(*layers, _linear(head, weights["head"]["bias"][0]))


def _linear(kernel: np.ndarray, bias: np.ndarray | None = None) -> Any:
    layer = nn.Linear(*kernel.shape, bias=bias is not None)
    layer.weight.data = _tensor(kernel.T)
    if bias is not None:
        layer.bias.data = _tensor(bias)
    return layer


def _tensor(array: np.ndarray) -> Any:
    return torch.from_numpy(array.copy(order="C"))
