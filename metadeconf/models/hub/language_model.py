"""Wraps a pretrained causal language model as a `Model`."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.base.episodes import Rows
from metadeconf.base.errors import require_count
from metadeconf.models.call_arguments import CallArguments
from metadeconf.models.hub.decoders import DECODERS
from metadeconf.models.hub.tokens import Tokenizer, ids_and_mask, tokenizer_of
from metadeconf.models.linen_adapter import LinenModel
from metadeconf.sources.checkpoint import Checkpoint, require_settings


class LanguageModel(LinenModel):
    """A pretrained model that maps tokens to logits or features. `pretrained` builds one.

    Its inputs are a dict of `ids` and a `mask` of the real tokens, each `[rows, tokens]`. They may
    be padded on either side, since a token's position counts only the real ones before it.

    Attributes:
        module: The Linen module, whose `apply` takes `variables`, or what `md.weights` gives.
        variables: Its pretrained weights.
        revision: The hub's commit that they come from, or None for a folder.
        vocabulary: The number of logits for each token.
        width: The number of features.
    """

    def __init__(self, checkpoint: Checkpoint, features: str | None) -> None:
        module, params = DECODERS[checkpoint.kind](checkpoint, features)
        self.module, self.variables = module, jax.device_put({"params": params})
        self.revision, self.width = checkpoint.revision, module.shape.width
        self.vocabulary = module.words
        self._tokenizer = _checked_tokenizer(checkpoint, module.longest)
        super().__init__(module, self.variables, CallArguments.of(module, {}, None))

    def prepare(self, texts: Iterable[str], *, length: int | None = None) -> dict[str, np.ndarray]:
        """Turns texts into the inputs of `Rows`, padded on the right. No chat template is applied.

        With a `length`, every text is cut or padded to that many tokens, so that all batches have
        one shape. Otherwise a text is cut at the model's limit.
        """
        if length is None:
            return self._tokenizer(texts)
        require_count("length", length)
        return {
            name: np.pad(field, ((0, 0), (0, length - field.shape[1])))
            for name, field in self._tokenizer.cut_at(length)(texts).items()
        }

    def next_token_rows(self, x: Mapping[str, Any]) -> Rows:
        """Returns `Rows` that label each token with the next, for inputs with any leading axes.

        Their mask leaves out the padding and each text's last token.
        """
        ids, real = ids_and_mask(x)
        followed = jnp.roll(real, -1, axis=-1).at[..., -1].set(False)
        return Rows(x, jnp.roll(ids, -1, axis=-1), mask=real & followed)


def _checked_tokenizer(checkpoint: Checkpoint, longest: int) -> Tokenizer:
    """Loads the tokenizer, if its two files agree on adding start and end tokens."""
    tokenizer = tokenizer_of(checkpoint, longest, any_side=True)
    # Releases of transformers differ on which file wins, so the two must agree.
    is_special = tokenizer.uncut.encode("a").special_tokens_mask or [0]
    added = {"add_bos_token": bool(is_special[0]), "add_eos_token": bool(is_special[-1])}
    require_settings(checkpoint, checkpoint.settings("tokenizer_config.json", {}), added)
    return tokenizer
