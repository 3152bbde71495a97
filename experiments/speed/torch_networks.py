"""What the PyTorch peers share: the same network and weights, the tasks, and the outer step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import metadeconf as md
from experiments.speed.gpt2_adapters import Gpt2Adapters
from experiments.speed.torch_gpt2 import AdaptedGpt2
from experiments.speed.workloads import BLOCKS, OUTER_RATE, Dense, Transformer, Workload

# A function that adds the meta-gradient to each parameter's `grad`, and returns the outer loss.
AddMetaGradient = Callable[[Workload, Any, list[Any]], float]


def stepper(add: AddMetaGradient, workload: Workload, weights: Any) -> Callable[[int], float]:
    """Returns a function that takes a given number of outer steps, and returns the last loss.

    The peers differ only in `add`, which computes the meta-gradient.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    network = network_for(workload, weights, device).to(device)
    tasks = [column.to(device) for column in as_columns(workload.episodes())]
    outer = torch.optim.Adam(network.parameters(), OUTER_RATE)

    def take_steps(count: int) -> float:
        for _ in range(count):
            outer.zero_grad()
            loss = add(workload, network, past_frozen_blocks(network, tasks))
            outer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return loss

    return take_steps


def accelerator_bytes() -> int | None:
    """Returns the peak memory that PyTorch has allocated on the GPU, or None without one."""
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None


def loss_for(workload: Workload) -> Any:
    """Returns the loss function: squared error for regression, and cross-entropy for classes."""
    return nn.functional.mse_loss if workload.ways is None else nn.functional.cross_entropy


def as_columns(episodes: md.Episodes) -> list[Any]:
    """Returns four tensors: support inputs and labels, then query inputs and labels.

    Images get their channels first, as PyTorch expects.
    """

    def inputs(x: Any) -> np.ndarray:
        return x["ids"] if isinstance(x, dict) else np.moveaxis(x, -1, 2)

    return [_tensor(array) for rows in episodes for array in (inputs(rows.x), rows.y)]


def past_frozen_blocks(network: Any, tasks: list[Any]) -> list[Any]:
    """Replaces GPT-2's token ids by the output of its frozen blocks. Other inputs are unchanged.

    Those blocks have no adapters, so they run once per outer step instead of in every inner step.
    """
    if not isinstance(network, AdaptedGpt2):
        return tasks
    support_x, support_y, query_x, query_y = tasks
    states = network.frozen_states(torch.cat([support_x, query_x], dim=1))
    support_x, query_x = states.tensor_split([support_x.shape[1]], dim=1)
    return [support_x, support_y, query_x, query_y]


def network_for(workload: Workload, weights: Any, device: str = "cpu") -> Any:
    """Builds the workload's network in PyTorch, from metadeconf's `weights`.

    Only GPT-2's frozen weights are put on `device`, since `Module.to` does not move them.
    """
    model, shape, layers = weights["model"], workload.network, []
    head = weights["head"]["kernel"]
    if isinstance(shape, Gpt2Adapters):
        return AdaptedGpt2(shape, model, _linear(head, weights["head"]["bias"][0]), device)
    if isinstance(shape, Transformer):
        return _Tagger(model["layers_1"], _linear(head, weights["head"]["bias"][0]))
    if isinstance(shape, Dense):
        for index in range(len(shape.widths)):
            layers.append(_linear(**model[f"Dense_{index}"]))
            if shape.batch_norm:
                layers.append(_batch_norm(nn.BatchNorm1d, **model[f"BatchNorm_{index}"]))
            layers.append(nn.ReLU())
    else:
        pooled, stride = shape.downsample == "pool", 2 if shape.downsample == "stride" else 1
        for index in range(BLOCKS):
            kernel = model[f"Conv_{index}"]["kernel"]
            conv = nn.Conv2d(kernel.shape[2], shape.filters, 3, stride, padding=1, bias=False)
            conv.weight.data = _tensor(kernel.transpose(3, 2, 0, 1))
            layers += [conv, _batch_norm(nn.BatchNorm2d, **model[f"BatchNorm_{index}"])]
            layers += [nn.MaxPool2d(2), nn.ReLU()] if pooled else [nn.ReLU()]
        if shape.downsample == "none":
            layers.append(nn.AdaptiveAvgPool2d(1))
        layers.append(nn.Flatten())
        # PyTorch flattens channels first.
        head = head.reshape(-1, shape.filters, head.shape[1]).swapaxes(0, 1).reshape(head.shape)
    return nn.Sequential(*layers, _linear(head, weights["head"]["bias"][0]))


class _Tagger(nn.Module):
    """The one-block transformer of `experiments.examples.tagger`, ported to PyTorch."""

    def __init__(self, weights: Any, head: Any) -> None:
        super().__init__()
        attention, parts = weights["MultiHeadAttention_0"], ("query", "key", "value", "out")
        width, self.heads, _ = attention["query"]["kernel"].shape
        self.words = nn.Embedding.from_pretrained(_tensor(weights["Embed_0"]["embedding"]), False)
        self.attention = nn.ModuleList(
            _linear(layer["kernel"].reshape(width, width), layer["bias"].ravel())
            for layer in map(attention.get, parts)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width, eps=1e-6) for _ in range(3))
        for index, norm in enumerate(self.norms):
            norm_weights = weights[f"LayerNorm_{index}"]
            norm.weight.data, norm.bias.data = (
                _tensor(norm_weights["scale"]),
                _tensor(norm_weights["bias"]),
            )
        # Flax numbers the outer layer first, since it is built first.
        first, second = (_linear(**weights[f"Dense_{index}"]) for index in (1, 0))
        self.mlp, self.head = nn.Sequential(first, nn.GELU("tanh"), second), head

    def forward(self, ids: Any) -> Any:
        """Returns the logits of each token.

        Attention is written out, since PyTorch's fused kernel has no second derivative.
        """
        tokens, (*projections, out) = self.words(ids), self.attention
        x = self.norms[0](tokens)
        q, k, v = (
            projection(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection in projections
        )
        attended = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        tokens = tokens + out(attended.transpose(1, 2).flatten(2))
        tokens = tokens + self.mlp(self.norms[1](tokens))
        return self.head(self.norms[2](tokens)).mT  # The loss takes the classes before the tokens.


def _linear(kernel: np.ndarray, bias: np.ndarray | None = None) -> Any:
    """Builds a linear layer from the weights of a Flax `Dense`, whose kernel is transposed."""
    layer = nn.Linear(*kernel.shape, bias=bias is not None)
    layer.weight.data = _tensor(kernel.T)
    if bias is not None:
        layer.bias.data = _tensor(bias)
    return layer


def _batch_norm(kind: Any, scale: np.ndarray, bias: np.ndarray) -> Any:
    """Builds a batch norm layer of class `kind` that always uses the batch's statistics."""
    layer = kind(len(scale), track_running_stats=False)
    layer.weight.data, layer.bias.data = _tensor(scale), _tensor(bias)
    return layer


def _tensor(array: np.ndarray) -> Any:
    """Copies an array into a contiguous tensor."""
    return torch.from_numpy(array.copy(order="C"))
