"""Sentence encoders: BERT (Devlin et al., NAACL 2019), pooled as in Sentence-BERT (Reimers and
Gurevych, EMNLP 2019)."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from metadeconf.base.errors import InputError, require
from metadeconf.models.hub.checkpoint import Checkpoint
from metadeconf.models.hub.transformer import Shape, TorchWeights, filled_batches, through_blocks

_PARTS = {name: f"attention.self.{name}" for name in ("query", "key", "value")}
_PARTS |= {
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_MEAN, _FIRST = "pooling_mode_mean_tokens", "pooling_mode_cls_token"
# Each length is compiled anew, so texts are padded to a multiple of this.
_LENGTH_STEP = 8
_TOKENS_AT_ONCE, _TEXTS_AT_ONCE = 512, 4096


class SentenceTransformer(nn.Module):
    """Maps token `ids`, and a `mask` of the real ones, to a vector for each text.

    Attributes:
        averages: Whether that is the mean over the real tokens, and not the first token.
        unit_length: Whether it is then scaled to a length of 1.
    """

    shape: Shape
    words: int
    longest: int
    averages: bool
    unit_length: bool

    @nn.compact
    def __call__(self, x: Mapping[str, jax.Array]) -> jax.Array:
        require(
            isinstance(x, Mapping) and {"ids", "mask"} <= x.keys(),
            'The encoder takes {"ids": ..., "mask": ...}, as its prepare method makes them.',
        )
        width, zeros, real = self.shape.width, nn.initializers.zeros, x["mask"].astype(bool)
        length = real.shape[1]
        require(length <= self.longest, f"The encoder reads at most {self.longest} tokens.")
        tokens = nn.Embed(self.words, width, name="words")(jnp.where(real, x["ids"], 0))
        tokens += self.param("positions", zeros, (self.longest, width))[:length]
        tokens += self.param("segment", zeros, (width,))
        tokens = through_blocks(self.shape, self.shape.norm("norm")(tokens), real)
        pooled = tokens[:, 0]
        if self.averages:
            pooled = tokens.sum(1, where=real[..., None]) / jnp.maximum(real.sum(1), 1)[:, None]
        if self.unit_length:
            pooled *= jax.lax.rsqrt(jnp.maximum(jnp.square(pooled).sum(-1, keepdims=True), 1e-24))
        return pooled


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Turns texts into tokens with the model's own tokenizer, and cuts them at `longest`."""

    tokenizer: Any
    longest: int
    lowers: bool

    def __call__(self, texts: Iterable[str]) -> dict[str, np.ndarray]:
        listed = [] if isinstance(texts, str) else list(texts)
        require(listed and all(isinstance(some, str) for some in listed), "Give a list of texts.")
        encoded = [some.ids for some in self.tokenizer.encode_batch(self._cleaned(listed))]
        lengths = np.array(list(map(len, encoded)))
        size = min(lengths.max() + -lengths.max() % _LENGTH_STEP, self.longest)
        mask = np.arange(size) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(encoded)
        return {"ids": ids, "mask": mask}

    def unknown_shares(self, texts: Sequence[str]) -> np.ndarray:
        unknown, shares = getattr(self.tokenizer.model, "unk_token", None), []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = self._cleaned(texts[start : start + _TEXTS_AT_ONCE])
            for text in self.tokenizer.encode_batch(some, add_special_tokens=False):
                shares.append(text.tokens.count(unknown) / max(len(text), 1))
        return np.array(shares)

    def _cleaned(self, texts: Sequence[str]) -> list[str]:
        return [text.strip().lower() if self.lowers else text.strip() for text in texts]

    def batches(self, x: dict[str, np.ndarray]) -> Iterator[tuple[np.ndarray, Any]]:
        """Yields row numbers and their inputs. A text's own length decides the shape of its batch,
        so its features do not depend on the other texts."""
        ladder = np.sort(np.outer([8, 12], 2 ** np.arange(self.longest.bit_length())), axis=None)
        sizes = np.minimum(ladder[np.searchsorted(ladder, x["mask"].sum(1))], self.longest)
        padded = {name: np.pad(some, ((0, 0), (0, sizes.max()))) for name, some in x.items()}
        for size in np.unique(sizes):
            count = max(_TOKENS_AT_ONCE // size, 1)
            for rows in filled_batches(np.flatnonzero(sizes == size), count):
                yield rows, {name: some[rows, :size] for name, some in padded.items()}


def text_encoder(checkpoint: Checkpoint) -> tuple[nn.Module, Any, Tokenizer]:
    """Returns the module, its parameters, and the function that prepares its inputs."""
    shape = Shape.of(checkpoint.settings("config.json"), norm_first=False)
    weights = TorchWeights(checkpoint.arrays(), "bert")
    params: dict[str, Any] = weights.blocks(shape, _PARTS) | {
        "words": {"embedding": weights["embeddings.word_embeddings.weight"]},
        "positions": weights["embeddings.position_embeddings.weight"],
        "segment": weights["embeddings.token_type_embeddings.weight"][0],
        "norm": weights.layer("embeddings.LayerNorm"),
    }
    sizes = len(params["words"]["embedding"]), len(params["positions"])
    module = SentenceTransformer(shape, *sizes, *_pooling(checkpoint))
    return module, params, _tokenizer(checkpoint, module.longest)


def _pooling(checkpoint: Checkpoint) -> tuple[bool, bool]:
    """Tells whether the model averages its tokens, and whether it normalises the result."""
    steps = {step["type"].rpartition(".")[2] for step in checkpoint.settings("modules.json", [])}
    pooling = checkpoint.settings("1_Pooling/config.json", {_MEAN: True})
    modes = {name for name, is_on in pooling.items() if name.startswith("pooling_mode") and is_on}
    unknown = sorted((steps - {"Transformer", "Pooling", "Normalize"}) | (modes - {_MEAN, _FIRST}))
    require(
        not unknown and len(modes) == 1,
        f"{checkpoint.name} pools its tokens by {', '.join(unknown or modes)}; choose a model that "
        "takes their mean, or the first one.",
    )
    return _MEAN in modes, "Normalize" in steps


def _tokenizer(checkpoint: Checkpoint, positions: int) -> Tokenizer:
    import tokenizers  # The core runs with JAX's own packages alone.

    path, limits = (
        checkpoint.path("tokenizer.json"),
        checkpoint.settings("sentence_bert_config.json", {}),
    )
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # That is the only type which the library raises.
        raise InputError(f"{path.name} of {checkpoint.name} is damaged; get it again.") from error
    longest = min(limits.get("max_seq_length") or positions, positions)
    tokenizer.no_padding()
    tokenizer.enable_truncation(longest)
    return Tokenizer(tokenizer, longest, limits.get("do_lower_case", False))
