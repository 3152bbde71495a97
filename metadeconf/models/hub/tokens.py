"""Tokenizes texts as a pretrained model's files specify."""

import copy
import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.base.errors import InputError, require
from metadeconf.models.hub.transformer import filled_batches
from metadeconf.sources.checkpoint import LIMITS, Checkpoint, require_settings

# These three sizes are rules of thumb.
_LENGTH_STEP = 8  # Texts are padded to a multiple of this, since each length is compiled anew.
_TOKENS_AT_ONCE = 512  # The tokens in one batch of `Encoder.encode`.
_TEXTS_AT_ONCE = 4096  # The texts that are tokenized together without truncation.
# The only supported value of each of these settings of a sentence encoder.
_USUAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
# Settings of transformers that overrule the tokenizer's own file, and their names there.
_OVERRULING = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Turns texts into padded token ids and a mask.

    Attributes:
        tokenizer: The model's tokenizer, which truncates at `longest` tokens.
        uncut: The same tokenizer without truncation.
        lowers: Whether texts are put in lower case first.
        prompt: The prefix that is put before each text.
        unknown: The id of the token that stands for whatever the vocabulary lacks.
    """

    tokenizer: Any
    uncut: Any
    longest: int
    lowers: bool
    prompt: str
    unknown: int | None

    def __call__(self, texts: Iterable[str]) -> dict[str, np.ndarray]:
        prompted = self._cased([self.prompt + text for text in _listed(texts)])
        encoded = [text.ids for text in self.tokenizer.encode_batch(prompted)]
        lengths = np.array(list(map(len, encoded)))
        size = min(lengths.max() + -lengths.max() % _LENGTH_STEP, self.longest)
        mask = np.arange(size) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(encoded)
        return {"ids": ids, "mask": mask}

    def cut_at(self, longest: int) -> "Tokenizer":
        """Returns a tokenizer with a lower limit."""
        require(longest <= self.longest, f"The model reads at most {self.longest} tokens.")
        tokenizer = _truncating(self.tokenizer, longest)
        return dataclasses.replace(self, tokenizer=tokenizer, longest=longest)

    def windows(self, texts: Iterable[str]) -> list[list[str]]:
        """Splits each text into pieces of about equal length that fit the model's token limit."""
        room, pieces = max(self.longest - len(self.uncut.encode(self.prompt)), 1), []
        for text, tokens in self._tokens(_listed(texts)):
            count = max(-(-len(tokens) // room), 1)
            starts = np.arange(1, count) * len(tokens) // count
            cuts = np.array(tokens.offsets)[starts, 0].tolist() if count > 1 else []
            pieces.append(
                [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
            )
        return pieces

    def unknown_shares(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the share of each text's characters that fall in unknown tokens.

        It counts characters, since some tokenizers make one token of any run of unknown ones.
        """
        shares = []
        for text, tokens in self._tokens(texts):
            spans = np.array(tokens.offsets, int).reshape(-1, 2)[
                np.array(tokens.ids) == self.unknown
            ]
            shares.append(np.diff(spans).sum() / max(len("".join(text.split())), 1))
        return np.array(shares)

    def batches(self, texts: Iterable[str]) -> Iterator[tuple[np.ndarray, Any]]:
        """Yields row numbers and their inputs, in batches of texts of similar length.

        A text's own length decides the shape of its batch, so its features do not depend on the
        other texts.
        """
        x = self(texts)
        ladder = np.sort(np.outer([8, 12], 2 ** np.arange(self.longest.bit_length())), axis=None)
        sizes = np.minimum(ladder[np.searchsorted(ladder, x["mask"].sum(1))], self.longest)
        padded = {name: np.pad(field, ((0, 0), (0, sizes.max()))) for name, field in x.items()}
        for size in np.unique(sizes):
            count = max(_TOKENS_AT_ONCE // size, 1)
            for rows in filled_batches(np.flatnonzero(sizes == size), count):
                yield rows, {name: field[rows, :size] for name, field in padded.items()}

    def _tokens(self, texts: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """Yields each text with its encoding, without truncation, prompt or special tokens."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            part = self._cased(texts[start : start + _TEXTS_AT_ONCE])
            yield from zip(
                part, self.uncut.encode_batch(part, add_special_tokens=False), strict=True
            )

    def _cased(self, texts: Sequence[str]) -> list[str]:
        return [text.lower() if self.lowers else text for text in texts]


def ids_and_mask(x: Any, longest: int | None = None) -> tuple[jax.Array, jax.Array]:
    """Returns the token ids in a model's inputs, with padding set to 0, and their boolean mask."""
    require(
        isinstance(x, Mapping) and {"ids", "mask"} <= x.keys(),
        'The model takes {"ids": ..., "mask": ...}, as its prepare method makes them.',
    )
    real = jnp.asarray(x["mask"], bool)
    require(
        longest is None or real.shape[-1] <= longest, f"The model reads at most {longest} tokens."
    )
    return jnp.where(real, x["ids"], 0), real


def tokenizer_of(checkpoint: Checkpoint, positions: int, any_side: bool = False) -> Tokenizer:
    """Loads a checkpoint's tokenizer, for a model that reads at most `positions` tokens.

    It always pads on the right. A checkpoint that asks for the left is refused, unless `any_side`
    says that the side makes no difference to the model.
    """
    import tokenizers  # The core runs with JAX's own packages alone.

    limits: dict[str, Any] = next(
        filter(None, (checkpoint.settings(file, {}) for file in LIMITS)), {}
    )
    require_settings(
        checkpoint, limits, _USUAL, ("max_seq_length", "do_lower_case", "unpad_inputs")
    )
    stated, rules = (
        checkpoint.settings("tokenizer_config.json", {}),
        checkpoint.settings("tokenizer.json"),
    )
    require_settings(checkpoint, stated, {"split_special_tokens": False})
    require_settings(checkpoint, stated, {} if any_side else {"padding_side": "right"})
    for name, (step, rule_name) in _OVERRULING.items():
        if name in stated and rule_name in (rules.get(step) or {}):
            rules[step][rule_name] = stated[name]
    try:
        cut, uncut = (tokenizers.Tokenizer.from_str(json.dumps(rules)) for _ in range(2))
    except Exception as error:  # That is the only type which the library raises.
        raise InputError(
            f"tokenizer.json of {checkpoint.name} is damaged; get it again."
        ) from error
    longest = int(
        min(limits.get("max_seq_length") or stated.get("model_max_length") or positions, positions)
    )
    for tokenizer in (cut, uncut):
        tokenizer.no_padding()
        tokenizer.no_truncation()
    cut.enable_truncation(longest, direction=stated.get("truncation_side", "right"))
    unknown = rules["model"].get("unk_id", cut.token_to_id(rules["model"].get("unk_token") or ""))
    lowers = limits.get("do_lower_case", False)
    return Tokenizer(cut, uncut, longest, lowers, default_prompt(checkpoint), unknown)


def default_prompt(checkpoint: Checkpoint) -> str:
    """Returns the prefix that a sentence encoder puts before every text, or "" for none."""
    sentence_config = checkpoint.settings("config_sentence_transformers.json", {})
    name, prompts = sentence_config.get("default_prompt_name"), sentence_config.get("prompts") or {}
    require(
        name is None or name in prompts,
        f"{checkpoint.name} has default_prompt_name={name!r}, but no such prompt; mend its files.",
    )
    return prompts.get(name) or ""


@functools.lru_cache(maxsize=4)  # Copying a vocabulary takes longer than encoding a batch.
def _truncating(tokenizer: Any, longest: int) -> Any:
    """Returns a copy of a tokenizer that truncates at `longest` tokens."""
    shorter = copy.deepcopy(tokenizer)
    shorter.enable_truncation(longest, direction=tokenizer.truncation["direction"])
    return shorter


def _listed(texts: Iterable[str]) -> list[str]:
    """Returns the texts as a list, and refuses a single string, an empty list and other types."""
    listed = [] if isinstance(texts, str) else list(texts)
    require(listed and all(isinstance(text, str) for text in listed), "Give a list of texts.")
    return listed
