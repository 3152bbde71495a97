"""The stack of transformer blocks that the image and text encoders share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from metadeconf.base.errors import require
from metadeconf.models.layers import Site


@dataclasses.dataclass(frozen=True)
class Shape:
    """Holds a transformer's sizes, and how its blocks are built.

    Attributes:
        norm_first: Whether a block normalises the input of each branch, and not the sum after it.
        scaled: Whether each branch has a learned scale for every channel.
    """

    width: int
    layers: int
    heads: int
    hidden: int
    epsilon: float
    norm_first: bool
    scaled: bool = False

    @classmethod
    def of(cls, config: Mapping[str, Any], norm_first: bool, scaled: bool = False) -> "Shape":
        usual = {"hidden_act": "gelu", "use_swiglu_ffn": False, "qkv_bias": True}
        usual |= {"position_embedding_type": "absolute", "is_decoder": False}
        for name, value in usual.items():
            require(
                config.get(name, value) == value,
                f"The model has {name}={config.get(name)!r}, and only {value!r} is supported.",
            )
        width = config["hidden_size"]
        hidden = int(config["mlp_ratio"] * width) if scaled else config["intermediate_size"]
        sizes = (width, config["num_hidden_layers"], config["num_attention_heads"], hidden)
        return cls(*sizes, config.get("layer_norm_eps", 1e-12), norm_first, scaled)

    def norm(self, name: str) -> nn.LayerNorm:
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)


class Block(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(self, tokens: jax.Array, bias: Any, wanted: int | None) -> jax.Array:
        """Returns only the first `wanted` tokens, which still attend to all.

        Any `bias` is added to the attention's logits, `[rows, heads, queries, keys]`.
        """
        shape = self.shape
        branches = {"attention": lambda x: self._attention(x, bias, wanted), "mlp": self._mlp}
        for name, branch in branches.items():
            norm = shape.norm(f"{name}_norm")
            change = branch(norm(tokens) if shape.norm_first else tokens)
            if shape.scaled:
                change *= self.param(f"{name}_scale", nn.initializers.ones, (shape.width,))
            tokens = tokens[:, :wanted] + change
            tokens = tokens if shape.norm_first else norm(tokens)
        return tokens

    @nn.nowrap
    def _attention(self, tokens: jax.Array, bias: Any, wanted: int | None) -> jax.Array:
        shape, sources = self.shape, {"query": tokens[:, :wanted], "key": tokens, "value": tokens}
        queries, keys, values = (
            nn.Dense(shape.width, name=name)(x).reshape(*x.shape[:2], shape.heads, -1)
            for name, x in sources.items()
        )
        logits = jnp.einsum("rqhd,rkhd->rhqk", queries / queries.shape[-1] ** 0.5, keys)
        logits = logits if bias is None else logits + bias
        read = jnp.einsum("rhqk,rkhd->rqhd", jax.nn.softmax(logits), values)
        return nn.Dense(shape.width, name="out")(jax.lax.collapse(read, 2))

    @nn.nowrap
    def _mlp(self, tokens: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Dense(self.shape.hidden, name="up")(tokens), approximate=False)
        return nn.Dense(self.shape.width, name="down")(hidden)


def through_blocks(
    shape: Shape, tokens: jax.Array, bias: Any = None, wanted: int | None = None
) -> jax.Array:
    """Runs "block0", "block1", ..., with the sites "layer1", ... between them.

    The last block computes only the first `wanted` tokens.
    """
    for index in range(shape.layers):
        if index:
            tokens = Site(name=f"layer{index}")(tokens)
        is_last = index == shape.layers - 1
        tokens = Block(shape, name=f"block{index}")(tokens, bias, wanted if is_last else None)
    return tokens


def filled_batches(rows: np.ndarray, size: int) -> np.ndarray:
    """Returns `[batches, size]`. The last batch is filled up with repeats."""
    return np.resize(rows, (-(-len(rows) // size), size))


class TorchWeights:
    """Hands out a checkpoint's arrays in the forms that Flax's layers take."""

    def __init__(self, arrays: Mapping[str, np.ndarray], prefix: str) -> None:
        # A model with a task's head keeps its encoder under a prefix. Old ones say gamma and beta.
        self._arrays = {
            name.removeprefix(f"{prefix}.")
            .replace("LayerNorm.gamma", "LayerNorm.weight")
            .replace("LayerNorm.beta", "LayerNorm.bias"): array
            for name, array in arrays.items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        require(name in self._arrays, f"The model's weights lack {name}; choose another model.")
        return self._arrays[name]

    def layer(self, name: str) -> dict[str, np.ndarray]:
        """Converts a layer norm, a dense layer or a convolution."""
        weight, bias = self[f"{name}.weight"], self[f"{name}.bias"]
        if weight.ndim == 1:
            return {"scale": weight, "bias": bias}
        kernel = weight.transpose(*range(2, weight.ndim), 1, 0)
        return {"kernel": np.ascontiguousarray(kernel), "bias": bias}

    def blocks(self, shape: Shape, names: Mapping[str, str]) -> dict[str, Any]:
        """Converts all blocks. `names` maps each of a `Block`'s parts to its name in PyTorch."""

        def part(name: str) -> Any:
            return self[name] if name in self._arrays else self.layer(name)

        return {
            f"block{index}": {
                ours: part(f"encoder.layer.{index}.{theirs}") for ours, theirs in names.items()
            }
            for index in range(shape.layers)
        }
