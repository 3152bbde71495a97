"""Wraps a pretrained image or text encoder as a `Model`."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from metadeconf.base.errors import require, require_count
from metadeconf.models.call_arguments import CallArguments
from metadeconf.models.hub.decoders import DECODERS
from metadeconf.models.hub.images import Cropper, image_encoder
from metadeconf.models.hub.text import BODIES, text_encoder
from metadeconf.models.hub.tokens import Tokenizer
from metadeconf.models.linen_adapter import LinenModel
from metadeconf.sources.checkpoint import Checkpoint

_BUILDERS: dict[str, Any] = {"dinov2": image_encoder, "vit": image_encoder}
_BUILDERS |= dict.fromkeys(BODIES, text_encoder)
# XLA leaves a core idle between matrix products, which a second batch fills.
_BATCHES_AT_ONCE = 2


class Encoder(LinenModel):
    """A pretrained model that maps images or texts to features. `pretrained` builds one.

    Attributes:
        module: The Linen module, whose `apply` takes `variables`, or what `md.weights` gives.
        variables: Its pretrained weights.
        revision: The hub's commit that they come from, or None for a folder.
        checksum: A hash of the model's files.
        image_size: The height to which `prepare` brings images, or None for a text encoder.
        width: The number of features.
    """

    def __init__(
        self, module: nn.Module, params: Any, inputs: Cropper | Tokenizer, checkpoint: Checkpoint
    ) -> None:
        self.module, self.variables, self._inputs = (
            module,
            jax.device_put({"params": params}),
            inputs,
        )
        self.revision, self.checksum = checkpoint.revision, checkpoint.checksum()
        self.image_size = inputs.height if isinstance(inputs, Cropper) else None
        self.width = min(getattr(module, "kept", None) or module.shape.width, module.shape.width)
        super().__init__(module, self.variables, CallArguments.of(module, {}, None))

    def prepare(self, examples: Iterable[Any]) -> Any:
        """Turns examples into the inputs of `Rows`, with the model's own preprocessing.

        Pillow images or uint8 arrays become uint8 `[examples, height, width, 3]`. Texts become a
        dict of `ids` and `mask`, each `[examples, tokens]`, and are cut at the model's limit.
        """
        return self._inputs(examples)

    def encode(self, examples: Iterable[Any], *, whole: bool = False) -> np.ndarray:
        """Returns the features `[examples, width]` of images or texts.

        A text is cut at the model's limit. With `whole`, it is read in windows of about equal
        length, whose features are averaged.
        """
        if whole and isinstance(self._inputs, Tokenizer):
            windows = self._inputs.windows(examples)
            counts = np.array(list(map(len, windows)), np.float32)
            window_features = self.encode(window for text in windows for window in text)
            starts = (counts.cumsum() - counts).astype(int)
            sums, lengths = (
                np.add.reduceat(part, starts)
                for part in (window_features, np.linalg.norm(window_features, axis=1))
            )
            # The average is rescaled to the mean norm of the windows' vectors.
            return sums * (lengths / counts / np.linalg.norm(sums, axis=1).clip(1e-12))[:, None]
        rows, batches = zip(*self._inputs.batches(examples), strict=True)
        features = functools.partial(_features, self.module, self.variables)
        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
            parts = list(pool.map(lambda batch: np.asarray(features(batch)), batches))
        # Batches are filled with repeats, so each row's first occurrence is taken, in row order.
        return np.concatenate(parts)[np.unique(np.concatenate(rows), return_index=True)[1]]

    def unknown_shares(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the share of each text's characters that the model's vocabulary lacks."""
        require(
            isinstance(self._inputs, Tokenizer), "This encoder reads images, and has no tokens."
        )
        return self._inputs.unknown_shares(texts)  # type: ignore[union-attr]


@functools.partial(jax.jit, static_argnums=0)
def _features(module: nn.Module, variables: Any, x: Any) -> jax.Array:
    """Runs an encoder at full float32 precision, which is not the default on a GPU."""
    with jax.default_matmul_precision("highest"):
        return module.apply(variables, x)  # type: ignore[return-value]


def encoder_of(checkpoint: Checkpoint, image_size: int | None) -> Encoder:
    """Builds the `Encoder` for a checkpoint, and refuses an architecture that is not supported."""
    name, kind = checkpoint.name, checkpoint.kind
    require(
        kind not in DECODERS,
        f"{name} is a causal language model, and no encoder; choose a sentence encoder such as "
        "sentence-transformers/all-MiniLM-L6-v2, or use this one through md.models.pretrained.",
    )
    require(
        kind in _BUILDERS,
        f"{name} is of the kind {kind!r}. The encoders are {', '.join(_BUILDERS)}, and the "
        f"language models are {', '.join(DECODERS)}.",
    )
    module, params, inputs = _BUILDERS[kind](checkpoint)
    if image_size is not None:
        require_count("image_size", image_size)
        require(isinstance(inputs, Cropper), f"{name} reads text, so it has no image size.")
        require(
            inputs.settings["do_resize"] or image_size == inputs.height,
            f"{name} sets do_resize=False, so its image size cannot be changed.",
        )
        inputs = dataclasses.replace(inputs, zoom=image_size / inputs.height)
    return Encoder(module, params, inputs, checkpoint)
