"""GPT-2 with adapters in plain JAX, which keeps LoRA's factors apart from the frozen weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from experiments.speed.gpt2_adapters import EPSILON, Gpt2Adapters


def frozen_states(shape: Gpt2Adapters, base: Any, ids: jax.Array) -> jax.Array:
    """Embeds the token ids, and runs the blocks before the first adapter."""
    tokens = jnp.take(base["words"]["embedding"], ids, axis=0) + base["positions"][: ids.shape[-1]]
    for block in shape.blocks[: shape.frozen_blocks]:
        tokens = _block(shape, base, {}, block, tokens)
    return tokens


def features(shape: Gpt2Adapters, base: Any, adapters: Any, tokens: jax.Array) -> jax.Array:
    """Runs the adapted blocks on the output of `frozen_states`, and averages over the tokens."""
    for block in shape.blocks[shape.frozen_blocks :]:
        tokens = _block(shape, base, adapters, block, tokens)
    return _normalised(tokens, **base["norm"]).mean(1)


def _block(
    shape: Gpt2Adapters, base: Any, adapters: Mapping[str, Any], block: str, tokens: jax.Array
) -> jax.Array:
    """Applies one transformer block, causal attention and then an MLP, with any LoRA adapters."""
    weights = base[block]

    def dense(layer: str, x: jax.Array) -> jax.Array:
        y = x @ weights[layer]["kernel"] + weights[layer]["bias"]
        factors = adapters.get(f"{block}/{layer}/lora")
        return y + x @ factors["down"] @ factors["up"] if factors else y

    x = _normalised(tokens, **weights["attention_norm"])
    queries, keys, values = (
        dense(layer, x).reshape(*x.shape[:2], shape.heads, -1)
        for layer in ("query", "key", "value")
    )
    logits = jnp.einsum("rqhd,rkhd->rhqk", queries, keys) / queries.shape[-1] ** 0.5
    attention = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), logits, -jnp.inf))
    tokens += dense("out", jnp.einsum("rhqk,rkhd->rqhd", attention, values).reshape(x.shape))
    hidden = dense("up", _normalised(tokens, **weights["mlp_norm"]))
    return tokens + dense("down", jax.nn.gelu(hidden))


def _normalised(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """Applies layer normalisation."""
    return jax.nn.standardize(x, epsilon=EPSILON) * scale + bias
