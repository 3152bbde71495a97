"""The stack of transformer blocks that the encoders and the language models share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from metadeconf.base.errors import require
from metadeconf.models.layers import Site

_TANH_GELU = functools.partial(nn.gelu, approximate=True)
# The activations, by the names that transformers gives them.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "silu": nn.silu,
}


@dataclasses.dataclass(frozen=True)
class Shape:
    """Holds a transformer's sizes, and how its blocks are built.

    Attributes:
        hidden: The width of the MLP's hidden layer.
        epsilon: What the norms add to the variance.
        norm_first: Whether a block normalises the input of each branch, and not the sum after it.
        scaled: Whether each branch has a learned scale for every channel.
        gated: Whether the activation is a gate on a second dense layer, as in SwiGLU.
        rms_norm: Whether the norms only divide by the root mean square.
        key_heads: The heads of keys and values, if groups of query heads share them.
        head_width: The width of a head, if it is not `width / heads`.
        without_bias: The dense layers of a block that have no bias.
    """

    width: int
    layers: int
    heads: int
    hidden: int
    epsilon: float
    norm_first: bool
    scaled: bool = False
    activation: str = "gelu"
    gated: bool = False
    rms_norm: bool = False
    key_heads: int | None = None
    head_width: int | None = None
    without_bias: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Mapping[str, Any], norm_first: bool, scaled: bool = False) -> "Shape":
        """Reads an encoder's shape from its config, and refuses settings that are not supported."""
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

    def norm(self, name: str) -> nn.LayerNorm | nn.RMSNorm:
        if self.rms_norm:
            return nn.RMSNorm(self.epsilon, name=name)
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)

    def dense(self, width: int, name: str) -> nn.Dense:
        return nn.Dense(width, use_bias=name not in self.without_bias, name=name)


class Block(nn.Module):
    """One transformer block: self-attention and an MLP, each with a residual path and a norm."""

    shape: Shape

    @nn.compact
    def __call__(self, tokens: jax.Array, bias: Any, wanted: int | None, angles: Any) -> jax.Array:
        """Returns the new states of the first `wanted` tokens, or of all if that is None.

        Those tokens still attend to all. Any `bias` is added to the attention's logits,
        `[rows, heads, queries, keys]`. Any `angles` are those of rotary positions,
        `[rows, tokens, head width / 2]`.
        """
        shape = self.shape
        branches = {
            "attention": lambda x: self._attention(x, bias, wanted, angles),
            "mlp": self._mlp,
        }
        for name, branch in branches.items():
            norm = shape.norm(f"{name}_norm")
            change = branch(norm(tokens) if shape.norm_first else tokens)
            if shape.scaled:
                change *= self.param(f"{name}_scale", nn.initializers.ones, (shape.width,))
            tokens = tokens[:, :wanted] + change
            tokens = tokens if shape.norm_first else norm(tokens)
        return tokens

    @nn.nowrap
    def _attention(
        self, tokens: jax.Array, bias: Any, wanted: int | None, angles: Any
    ) -> jax.Array:
        shape, sources = self.shape, {"query": tokens[:, :wanted], "key": tokens, "value": tokens}
        key_heads = shape.key_heads or shape.heads
        head_width = shape.head_width or shape.width // shape.heads
        queries, keys, values = (
            shape.dense(heads * head_width, name)(x).reshape(*x.shape[:2], heads, head_width)
            for (name, x), heads in zip(
                sources.items(), (shape.heads, key_heads, key_heads), strict=True
            )
        )
        if angles is not None:
            queries, keys = _rotated(queries, angles[:, :wanted]), _rotated(keys, angles)
        if key_heads < shape.heads:
            keys, values = (x.repeat(shape.heads // key_heads, axis=2) for x in (keys, values))
        logits = jnp.einsum("rqhd,rkhd->rhqk", queries / queries.shape[-1] ** 0.5, keys)
        logits = logits if bias is None else logits + bias
        attended = jnp.einsum("rhqk,rkhd->rqhd", jax.nn.softmax(logits), values)
        return shape.dense(shape.width, "out")(jax.lax.collapse(attended, 2))

    @nn.nowrap
    def _mlp(self, tokens: jax.Array) -> jax.Array:
        shape, activation = self.shape, ACTIVATIONS[self.shape.activation]
        hidden = shape.dense(shape.hidden, "up")(tokens)
        if shape.gated:
            hidden *= activation(shape.dense(shape.hidden, "gate")(tokens))
        else:
            hidden = activation(hidden)
        return shape.dense(shape.width, "down")(hidden)


def _rotated(heads: jax.Array, angles: jax.Array) -> jax.Array:
    """Applies rotary position embeddings to queries or keys.

    Each pair of channels, one from either half of a head, is rotated by its angle.
    """
    cos, sin = (wave(angles)[:, :, None].astype(heads.dtype) for wave in (jnp.cos, jnp.sin))
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def through_blocks(
    shape: Shape, tokens: jax.Array, bias: Any = None, wanted: int | None = None, angles: Any = None
) -> jax.Array:
    """Runs "block0", "block1", ..., with the sites "layer1", ... between them.

    The last block computes only the first `wanted` tokens.
    """
    for index in range(shape.layers):
        if index:
            tokens = Site(name=f"layer{index}")(tokens)
        is_last = index == shape.layers - 1
        tokens = Block(shape, name=f"block{index}")(
            tokens, bias, wanted if is_last else None, angles
        )
    return tokens


def attention_bias(visible: jax.Array, dtype: Any) -> jax.Array:
    """Returns the additive attention mask that hides the keys which are not `visible`.

    It is finite, since a query may see no key at all.
    """
    return jnp.where(visible, 0, jnp.finfo(dtype).min / 2).astype(dtype)


def mean_token(tokens: jax.Array, real: jax.Array) -> jax.Array:
    """Averages each row's real tokens."""
    return tokens.sum(1, where=real[..., None]) / jnp.maximum(real.sum(1), 1)[:, None]


def filled_batches(rows: np.ndarray, size: int) -> np.ndarray:
    """Splits row numbers into `[batches, size]`, and fills the last batch with repeats."""
    return np.resize(rows, (-(-len(rows) // size), size))


class TorchWeights:
    """Converts a PyTorch checkpoint's arrays to the parameters of Flax layers."""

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

    def layer(self, name: str, has_bias: bool = True) -> dict[str, np.ndarray]:
        """Converts a norm, a dense layer or a convolution."""
        weight, bias = self[f"{name}.weight"], {"bias": self[f"{name}.bias"]} if has_bias else {}
        if weight.ndim == 1:
            return {"scale": weight} | bias
        kernel = weight.transpose(*range(2, weight.ndim), 1, 0)
        return {"kernel": np.ascontiguousarray(kernel)} | bias

    def blocks(
        self, shape: Shape, names: Mapping[str, str], stack: str = "encoder.layer"
    ) -> dict[str, Any]:
        """Converts all blocks. `names` maps each of a `Block`'s parts to its name in PyTorch."""

        def part(flax_name: str, torch_name: str) -> Any:
            if torch_name in self._arrays:
                return self[torch_name]
            is_rms_norm = shape.rms_norm and flax_name.endswith("norm")
            return self.layer(
                torch_name, has_bias=not is_rms_norm and flax_name not in shape.without_bias
            )

        return {
            f"block{index}": {
                flax_name: part(flax_name, f"{stack}.{index}.{torch_name}")
                for flax_name, torch_name in names.items()
            }
            for index in range(shape.layers)
        }
