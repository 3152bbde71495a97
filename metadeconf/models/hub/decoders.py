"""Causal language models: GPT-2 (Radford et al., 2019), and Llama (Touvron et al., 2023) with its
relatives Mistral and Qwen2."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from metadeconf.base.errors import require
from metadeconf.models.hub.rotary import rotary_frequencies
from metadeconf.models.hub.tokens import ids_and_mask
from metadeconf.models.hub.transformer import (
    ACTIVATIONS,
    Shape,
    TorchWeights,
    attention_bias,
    mean_token,
    through_blocks,
)
from metadeconf.sources.checkpoint import Checkpoint, require_settings

_ATTENTION, _MLP = ("query", "key", "value", "out"), ("gate", "up", "down")
# The name in PyTorch of each part of a block.
_GPT2_PARTS = {"attention_norm": "ln_1", "fused": "attn.c_attn", "out": "attn.c_proj"}
_GPT2_PARTS |= {"mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"}
_LLAMA_PARTS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_LLAMA_PARTS |= {name: f"self_attn.{name[0]}_proj" for name in _ATTENTION}
_LLAMA_PARTS |= {name: f"mlp.{name}_proj" for name in _MLP}
# The defaults of the transformers library, for settings that a model's config leaves out.
_GPT2: dict[str, Any] = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None}
_GPT2 |= {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
}
_LLAMA: dict[str, Any] = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA |= {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": _GPT2,
    "llama": _LLAMA | {"intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": _LLAMA
    | {"intermediate_size": 14336, "max_position_embeddings": 131072}
    | {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _LLAMA
    | {"intermediate_size": 22016, "max_position_embeddings": 32768, "num_key_value_heads": 32},
}
# The only supported value of each of these settings.
_FIXED: dict[str, Any] = {
    **dict.fromkeys(("is_causal", "scale_attn_weights"), True),
    **dict.fromkeys(("add_cross_attention", "scale_attn_by_inverse_layer_idx"), False),
    **dict.fromkeys(("rope_interleaved", "use_sliding_window"), False),
    "quantization_config": None,
    "pruned_heads": {},
}


class CausalTransformer(nn.Module):
    """Maps token `ids`, and a `mask` of the real ones, to the logits of each next token.

    Attributes:
        words: The size of the vocabulary.
        longest: The most tokens in a text.
        tied: Whether the embeddings are also the output layer.
        features: What it returns in place of logits: "last", "mean" or "tokens", as in
            `pretrained`.
        frequencies: The frequencies of its rotary position embeddings, or None for learned
            positions.
        window: How many tokens each one attends to, itself included, or None for all before it.
    """

    shape: Shape
    words: int
    longest: int
    tied: bool
    features: str | None = None
    frequencies: tuple[float, ...] | None = None
    window: int | None = None

    @nn.compact
    def __call__(self, x: Mapping[str, jax.Array]) -> jax.Array:
        ids, real = ids_and_mask(x, self.longest)
        places, width = jnp.maximum(real.cumsum(1) - 1, 0), self.shape.width
        embedding = nn.Embed(self.words, width, name="words")
        tokens, angles = embedding(ids), None
        if self.frequencies is None:
            learned = self.param("positions", nn.initializers.normal(0.02), (self.longest, width))
            tokens += jnp.take(learned, places, axis=0)
        else:
            angles = places[..., None] * np.array(self.frequencies, np.float32)
        visible = real[:, None] & np.tri(real.shape[1], dtype=bool)
        if self.window:
            visible &= places[..., None] - places[:, None] < self.window
        bias = attention_bias(visible[:, None], tokens.dtype)
        tokens = self.shape.norm("norm")(through_blocks(self.shape, tokens, bias, angles=angles))
        if self.features == "last":
            return mean_token(tokens, real & (places == places[:, -1:]))
        if self.features == "mean":
            return mean_token(tokens, real)
        if self.features == "tokens":
            return tokens
        if self.tied:
            return embedding.attend(tokens)
        return nn.Dense(self.words, use_bias=False, name="output")(tokens)


def gpt2(checkpoint: Checkpoint, features: str | None) -> tuple[CausalTransformer, Any]:
    """Converts a GPT-2 checkpoint to a Linen module and its parameters."""
    config = _config(checkpoint, "activation_function")
    width = config["n_embd"]
    shape = Shape(
        *(width, config["n_layer"], config["n_head"], config["n_inner"] or 4 * width),
        epsilon=config["layer_norm_epsilon"],
        norm_first=True,
        activation=config["activation_function"],
    )
    # GPT-2 stores a block's matrices the other way round from PyTorch's dense layers.
    arrays = {
        name: array.T if array.ndim == 2 and ".c_" in name else array
        for name, array in checkpoint.arrays().items()
    }
    weights = TorchWeights(arrays, "transformer")
    params = weights.blocks(shape, _GPT2_PARTS, "h")
    for block in params.values():
        thirds = {name: np.split(array, 3, axis=-1) for name, array in block.pop("fused").items()}
        for place, layer in enumerate(_ATTENTION[:3]):
            block[layer] = {name: parts[place] for name, parts in thirds.items()}
    params |= {
        "words": {"embedding": weights["wte.weight"]},
        "positions": weights["wpe.weight"],
        "norm": weights.layer("ln_f"),
    }
    sizes = len(weights["wte.weight"]), len(weights["wpe.weight"])
    module = CausalTransformer(shape, *sizes, config["tie_word_embeddings"], features)
    return module, params | _output_layer(module, weights)


def llama(checkpoint: Checkpoint, features: str | None) -> tuple[CausalTransformer, Any]:
    """Converts a Llama, Mistral or Qwen2 checkpoint to a Linen module and its parameters."""
    config = _config(checkpoint, "hidden_act")
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_width = config.get("head_dim") or width // heads
    shape = Shape(
        *(width, config["num_hidden_layers"], heads, config["intermediate_size"]),
        epsilon=config["rms_norm_eps"],
        norm_first=True,
        activation=config["hidden_act"],
        gated=True,
        rms_norm=True,
        key_heads=config.get("num_key_value_heads"),
        head_width=head_width,
        without_bias=_without_bias(config),
    )
    frequencies = rotary_frequencies(checkpoint, config, head_width)
    weights = TorchWeights(checkpoint.arrays(), "model")
    params = weights.blocks(shape, _LLAMA_PARTS, "layers") | {
        "words": {"embedding": weights["embed_tokens.weight"]},
        "norm": weights.layer("norm", has_bias=False),
    }
    sizes = len(weights["embed_tokens.weight"]), config["max_position_embeddings"]
    window = config["sliding_window"] if checkpoint.kind == "mistral" else None
    tied = config["tie_word_embeddings"]
    module = CausalTransformer(shape, *sizes, tied, features, frequencies, window)
    return module, params | _output_layer(module, weights)


DECODERS: dict[str, Callable[[Checkpoint, str | None], tuple[CausalTransformer, Any]]] = {
    "gpt2": gpt2,
    **dict.fromkeys(("llama", "mistral", "qwen2"), llama),
}


def _config(checkpoint: Checkpoint, activation: str) -> dict[str, Any]:
    """Returns the model's config with defaults filled in, and refuses unsupported settings.

    `activation` is the config's key for the activation function.
    """
    config = _DEFAULTS[checkpoint.kind] | checkpoint.settings("config.json")
    stated = {name: value for name, value in config.items() if value is not None}
    require_settings(checkpoint, stated, _FIXED)
    for attention in config.get("layer_types") or ():
        require_settings(checkpoint, {"layer_types": attention}, {"layer_types": "full_attention"})
    require(
        config[activation] in ACTIVATIONS,
        f"{checkpoint.name} sets {activation}={config[activation]!r}, which is not supported; "
        f"choose a model with {', '.join(ACTIVATIONS)}.",
    )
    return config


def _without_bias(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Names the dense layers that have no bias in a block of Llama or its relatives."""
    if config["model_type"] == "qwen2":
        return ("out", *_MLP)
    attention = () if config.get("attention_bias") else _ATTENTION
    return attention if config.get("mlp_bias") else (*attention, *_MLP)


def _output_layer(module: CausalTransformer, weights: TorchWeights) -> dict[str, Any]:
    """Returns the output layer's parameters, or nothing if the module has no separate one."""
    if module.tied or module.features:
        return {}
    return {"output": weights.layer("lm_head", has_bias=False)}
