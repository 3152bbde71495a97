"""GPT-2 with adapters in PyTorch, as PEFT has them: `x @ W + x @ A @ B`, with a frozen W."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from experiments.speed.gpt2_adapters import EPSILON, Gpt2Adapters


class AdaptedGpt2(nn.Module):
    """GPT-2 with LoRA adapters and a head, whose `forward` takes the output of `frozen_states`.

    The frozen weights are plain tensors, which need no gradient. As parameters or buffers they
    would be copied for each task by `higher`, and walked at each step by the other peers.
    """

    def __init__(
        self, shape: Gpt2Adapters, adapters: Mapping[str, Any], head: Any, device: str
    ) -> None:
        super().__init__()
        self.shape, self.head = shape, head
        dtype = head.weight.dtype
        self.base = shape.base(lambda array: torch.from_numpy(array).to(device, dtype))
        self.adapters = nn.ModuleDict(
            {name.removesuffix("/lora"): _Adapter(**factors) for name, factors in adapters.items()}
        )

    @torch.no_grad()
    def frozen_states(self, ids: Any) -> Any:
        """Runs the blocks before the first adapter, on all rows of all tasks at once."""
        tokens = self.base["words"]["embedding"][ids.flatten(0, -2)]
        tokens += self.base["positions"][: ids.shape[-1]]
        for block in self.shape.blocks[: self.shape.frozen_blocks]:
            tokens = self._block(block, tokens, _fused_attention)
        return tokens.unflatten(0, ids.shape[:-1])

    def forward(self, tokens: Any) -> Any:
        for block in self.shape.blocks[self.shape.frozen_blocks :]:
            tokens = self._block(block, tokens, _plain_attention)
        return self.head(_normalised(tokens, **self.base["norm"]).mean(1))

    def _block(self, block: str, tokens: Any, attention: Any) -> Any:
        """Applies one transformer block, with the given attention function and any adapters."""
        weights = self.base[block]

        def dense(layer: str, x: Any) -> Any:
            y = functional.linear(x, weights[layer]["kernel"].T, weights[layer]["bias"])
            name = f"{block}/{layer}"
            return y + self.adapters[name](x) if name in self.adapters else y

        x = _normalised(tokens, **weights["attention_norm"])
        heads = (
            dense(layer, x).unflatten(-1, (self.shape.heads, -1)).transpose(1, 2)
            for layer in ("query", "key", "value")
        )
        tokens = tokens + dense("out", attention(*heads).transpose(1, 2).flatten(2))
        hidden = dense("up", _normalised(tokens, **weights["mlp_norm"]))
        return tokens + dense("down", functional.gelu(hidden, approximate="tanh"))


class _Adapter(nn.Module):
    """A LoRA adapter, whose low-rank product is added to a frozen layer's output."""

    def __init__(self, down: Any, up: Any) -> None:
        super().__init__()
        self.down, self.up = (nn.Parameter(torch.tensor(factor)) for factor in (down, up))

    def forward(self, x: Any) -> Any:
        return x @ self.down @ self.up


def _normalised(x: Any, scale: Any, bias: Any) -> Any:
    """Applies layer normalisation."""
    return functional.layer_norm(x, scale.shape, scale, bias, EPSILON)


def _fused_attention(queries: Any, keys: Any, values: Any) -> Any:
    """Computes causal attention with PyTorch's fused kernel, for the frozen blocks."""
    return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)


def _plain_attention(queries: Any, keys: Any, values: Any) -> Any:
    """Computes causal attention step by step, since the fused kernel has no second derivative."""
    logits = queries @ keys.mT / queries.shape[-1] ** 0.5
    future = torch.full(logits.shape[-2:], -torch.inf, device=logits.device).triu(1)
    return (logits + future).softmax(-1) @ values
