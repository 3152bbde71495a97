"""Sentence encoders: BERT (Devlin et al., NAACL 2019), RoBERTa (Liu et al., 2019) and MPNet (Song
et al., NeurIPS 2020), pooled as in Sentence-BERT (Reimers and Gurevych, EMNLP 2019)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from metadeconf.base.errors import require
from metadeconf.models.hub.tokens import Tokenizer, default_prompt, ids_and_mask, tokenizer_of
from metadeconf.models.hub.transformer import (
    Shape,
    TorchWeights,
    attention_bias,
    mean_token,
    through_blocks,
)
from metadeconf.sources.checkpoint import Checkpoint, require_settings

# The architecture behind each `model_type`.
BODIES = {"bert": "bert", "mpnet": "mpnet"}
BODIES |= dict.fromkeys(("roberta", "xlm-roberta", "camembert"), "roberta")
# The name in PyTorch of each part of a block.
_MLP = {"up": "intermediate.dense", "down": "output.dense", "mlp_norm": "output.LayerNorm"}
_ATTENTION = {name: f"attention.self.{name}" for name in ("query", "key", "value")}
_ATTENTION |= {"out": "attention.output.dense", "attention_norm": "attention.output.LayerNorm"}
_MPNET_ATTENTION = {name: f"attention.attn.{name[0]}" for name in ("query", "key", "value", "out")}
_MPNET_ATTENTION["attention_norm"] = "attention.LayerNorm"
_OLDER_MODES = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
# MPNet's number of relative position buckets, and the distance at which their log scale ends.
_BUCKETS, _FURTHEST = 32, 128


class SentenceTransformer(nn.Module):
    """Maps token `ids`, and a `mask` of the real ones, to a vector for each text.

    Attributes:
        words: The size of the vocabulary.
        longest: The most tokens in a text.
        averages: Whether the vector is the mean over the real tokens, and not the first token.
        unit_length: Whether it is then scaled to a length of 1.
        relative: Whether attention has a relative position bias, as in MPNet.
        kept: How many of the features are returned, if not all.
    """

    shape: Shape
    words: int
    longest: int
    averages: bool
    unit_length: bool
    relative: bool = False
    kept: int | None = None

    @nn.compact
    def __call__(self, x: Mapping[str, jax.Array]) -> jax.Array:
        ids, real = ids_and_mask(x, self.longest)
        width, zeros, length = self.shape.width, nn.initializers.zeros, real.shape[1]
        tokens = nn.Embed(self.words, width, name="words")(ids)
        tokens += self.param("positions", zeros, (self.longest, width))[:length]
        tokens += self.param("segment", zeros, (width,))
        bias = attention_bias(real[:, None, None], tokens.dtype)
        if self.relative:
            biases = self.param("distances", zeros, (_BUCKETS, self.shape.heads))
            bias += biases[_distance_buckets(length)].transpose(2, 0, 1)
        tokens = through_blocks(self.shape, self.shape.norm("norm")(tokens), bias)
        pooled = mean_token(tokens, real) if self.averages else tokens[:, 0]
        if self.unit_length:
            pooled *= jax.lax.rsqrt(jnp.maximum(jnp.square(pooled).sum(-1, keepdims=True), 1e-24))
        return pooled[:, : self.kept]


def text_encoder(checkpoint: Checkpoint) -> tuple[nn.Module, Any, Tokenizer]:
    """Converts a sentence encoder's checkpoint to a module, its parameters and its tokenizer."""
    config = checkpoint.settings("config.json")
    shape, body = Shape.of(config, norm_first=False), BODIES[config["model_type"]]
    weights, is_mpnet = TorchWeights(checkpoint.arrays(), body), body == "mpnet"
    # MPNet and RoBERTa number their positions from just after the padding token's id.
    first_position = {"bert": 0, "mpnet": 2, "roberta": config.get("pad_token_id", 1) + 1}[body]
    params: dict[str, Any] = weights.blocks(
        shape, (_MPNET_ATTENTION if is_mpnet else _ATTENTION) | _MLP
    ) | {
        "words": {"embedding": weights["embeddings.word_embeddings.weight"]},
        "positions": weights["embeddings.position_embeddings.weight"][first_position:],
        "norm": weights.layer("embeddings.LayerNorm"),
    }
    if is_mpnet:
        params["distances"] = weights["encoder.relative_attention_bias.weight"]
        params["segment"] = np.zeros(shape.width, np.float32)
    else:
        params["segment"] = weights["embeddings.token_type_embeddings.weight"][0]
    sentence_config = checkpoint.settings("config_sentence_transformers.json", {})
    require_settings(checkpoint, sentence_config, {"model_type": "SentenceTransformer"})
    sizes = len(params["words"]["embedding"]), len(params["positions"])
    module = SentenceTransformer(
        shape, *sizes, *_pooling(checkpoint), is_mpnet, sentence_config.get("truncate_dim")
    )
    return module, params, tokenizer_of(checkpoint, module.longest)


def _pooling(checkpoint: Checkpoint) -> tuple[bool, bool]:
    """Returns whether the model averages its tokens, and whether it normalises the result."""
    modules = checkpoint.settings("modules.json", [])
    steps = {step["type"].rpartition(".")[2]: step.get("path") for step in modules}
    require_settings(
        checkpoint,
        {"Pooling's path": steps.get("Pooling", "1_Pooling")},
        {"Pooling's path": "1_Pooling"},
    )
    pooling = checkpoint.settings("1_Pooling/config.json", None if "Pooling" in steps else {})
    older = [name for name, is_on in pooling.items() if name.startswith("pooling_mode_") and is_on]
    modes = np.ravel(
        pooling.get("pooling_mode") or [_OLDER_MODES.get(name, name) for name in older] or "mean"
    ).tolist()
    unknown = sorted(
        (set(steps) - {"Transformer", "Pooling", "Normalize"}) | (set(modes) - {"mean", "cls"})
    )
    require(
        not unknown and len(modes) == 1,
        f"{checkpoint.name} pools its tokens by {', '.join(unknown or modes)} (see its modules and "
        "pooling_mode); choose a model that takes their mean, or the first one.",
    )
    require_settings(
        checkpoint, pooling, {"include_prompt": True} if default_prompt(checkpoint) else {}
    )
    normalising = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
    require_settings(checkpoint, checkpoint.settings("2_Normalize/config.json", {}), normalising)
    return modes == ["mean"], "Normalize" in steps


def _distance_buckets(length: int) -> np.ndarray:
    """Returns the relative position bucket of each pair of tokens, `[length, length]`.

    Each direction has half of the buckets. Short distances have one each, and longer ones are
    spaced logarithmically.
    """
    offsets, half = np.arange(length) - np.arange(length)[:, None], _BUCKETS // 2
    distances, exact = np.abs(offsets), half // 2
    # In float32, as in the original, since some distances lie on a bucket's edge.
    scaled = np.log(np.maximum(distances, exact).astype(np.float32) / exact)
    far = exact + (scaled / np.float32(np.log(_FURTHEST / exact)) * (half - exact)).astype(int)
    return half * (offsets > 0) + np.where(distances < exact, distances, np.minimum(far, half - 1))
