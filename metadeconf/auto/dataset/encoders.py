"""Turns a folder's images or a column's texts into features, with a pretrained encoder."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from metadeconf.auto.dataset.names import unnamed
from metadeconf.auto.dataset.pictures import image_paths
from metadeconf.auto.dataset.settings import NONE
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.reading import FILE
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text
from metadeconf.base.codec import Stored
from metadeconf.base.errors import InputError, require
from metadeconf.sources.cache import digest
from metadeconf.sources.checkpoint import Checkpoint, UnavailableError
from metadeconf.sources.images import Whites, whole_image
from metadeconf.sources.vector_cache import VectorCache

if TYPE_CHECKING:
    from metadeconf.models.hub.encoder import Encoder


# Each row's features are scaled to this norm, so they weigh as much as 4² standardised numbers.
FEATURE_NORM = 4
# The examples that are encoded between two writes to the cache. These are round numbers.
_IMAGES_AT_ONCE, _TEXTS_AT_ONCE = 64, 4096


@dataclasses.dataclass(frozen=True)
class EncodedColumn(Stored):
    """Describes a column that a pretrained encoder reads, so that `predict` uses the same one.

    Attributes:
        width: The number of features.
        encoder: A model's name on the Hugging Face Hub, or the absolute path of a folder.
        revision, checksum, image_size: As the `Encoder` has them. `image_size` is None for text.
        length: The norm to which each row's features are scaled.
    """

    name: str
    width: int
    encoder: str
    revision: str | None
    checksum: str
    image_size: int | None
    length: float = dataclasses.field(default=FEATURE_NORM, repr=False)

    @classmethod
    def of_images(cls, table: Table, name: str, image_size: int | None) -> EncodedColumn:
        remedy = (
            "--encoder may name a folder that holds it, and --encoder=none trains from scratch."
        )
        encoder = _loaded(lambda: open_encoder(Checkpoint(name, None), image_size), remedy)
        require(encoder.image_size, f"{name} reads text; name an image encoder in --encoder.")
        return cls._of(table, FILE, name, encoder)

    @classmethod
    def of_text(cls, table: Table, column: str, name: str) -> EncodedColumn:
        remedy = "Name a folder that holds it in --encoder, or leave out --text."
        encoder = _loaded(lambda: open_encoder(Checkpoint(name, None), None), remedy)
        require(not encoder.image_size, f"{name} reads images; name a text encoder in --encoder.")
        return cls._of(table, column, name, encoder)

    @classmethod
    def _of(cls, table: Table, column: str, name: str, encoder: Encoder) -> EncodedColumn:
        width = encoder.width
        check_limit(f"Once encoded, {table.name}", "cells", len(table) * width)
        return cls(column, width, name, encoder.revision, encoder.checksum, encoder.image_size)

    @property
    def credit(self) -> str:
        """Returns the phrase that names the encoder in a report."""
        return (
            f"through the pretrained {self.encoder if self.revision else Path(self.encoder).name}"
        )

    @property
    def recipe(self) -> int:
        """Returns the version of the encoding procedure, which is part of the cache's key.

        Raise it whenever an example would give other features, so that no stale cache is read.
        """
        return 2

    def load(self) -> Encoder:
        return open_encoder(Checkpoint(self.encoder, self.revision), self.image_size)

    def encode(self, encoder: Encoder, examples: Iterable[Any]) -> np.ndarray:
        return encoder.encode(examples, whole=True)

    def read(self, table: Table, whites: Whites | None = None) -> np.ndarray:
        """Returns the features as `[rows, width]`, with zeros for an empty text."""
        check_limit(f"Once encoded, {table.name}", "cells", len(table) * self.width)
        keys, encoder = self.contents(table), self._same_encoder()
        if self.image_size:
            paths = image_paths(table)
            features = self._features(
                encoder, keys, lambda row: whole_image(paths[row], whites), whites
            )
        else:
            texts = self._texts(table)
            features = self._features(encoder, keys, texts.__getitem__, None)
            features[empty := np.array([not text for text in texts])] = 0
            table.count(table.cells(self.name), empty, "with no text, taken as missing")
            strange = (
                "whose text the encoder can hardly read (another --encoder may know its language)"
            )
            table.count(table.cells(self.name), encoder.unknown_shares(texts) > 0.5, strange)
        return features * (
            self.length / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-12)
        )

    def contents(self, table: Table) -> list[bytes]:
        """Returns a hash of each row's image file or text."""
        if self.image_size:
            return [hashlib.sha256(path.read_bytes()).digest() for path in image_paths(table)]
        return [hashlib.sha256(text.encode()).digest() for text in self._texts(table)]

    def _texts(self, table: Table) -> list[str]:
        text = as_text(table.cells(self.name))
        check_limit(
            f"A text of {table.name}", "characters", text.str.len().to_numpy(int).max(initial=0)
        )
        return text.mask(unnamed(table, text), "").tolist()

    def _features(
        self,
        encoder: Encoder,
        keys: Sequence[bytes],
        example: Callable[[int], Any],
        whites: Whites | None,
    ) -> np.ndarray:
        """Returns each row's features, and encodes only the distinct examples not in the cache.

        `keys` has each row's content hash, and `example` loads a row's image or text.
        """
        rows = {key: row for row, key in enumerate(keys)}
        cache = VectorCache(
            f"features-{digest(self.recipe, self.checksum, self.image_size, whites or None)}"
        )
        found = cache.read(rows)
        new = [key for key in rows if key not in found]
        size, unit = (_IMAGES_AT_ONCE, "image") if self.image_size else (_TEXTS_AT_ONCE, "text")
        with tqdm(
            desc="Encoding", total=len(new), unit=unit, leave=False, delay=2, disable=None
        ) as bar:
            for batch in (new[start : start + size] for start in range(0, len(new), size)):
                features = self.encode(encoder, (example(rows[key]) for key in batch))
                require(np.isfinite(features).all(), f"{self.encoder} is damaged; get it again.")
                cache.write(computed := dict(zip(batch, features, strict=True)))
                found |= computed
                bar.update(len(batch))
        return np.array([found[key] for key in keys], np.float32).reshape(-1, self.width)

    def _same_encoder(self) -> Encoder:
        """Loads the encoder, and refuses one whose checksum differs from that of the fit."""
        remedy = "Name a folder with the same files in --encoder."
        encoder = _loaded(self.load, remedy)
        require(
            encoder.checksum == self.checksum,
            f"{self.encoder} has other weights or settings than the fit was made with. {remedy}",
        )
        return encoder


def encoder_name(given: str | os.PathLike[str] | None) -> str | None:
    """Normalises `--encoder`. A folder becomes an absolute path, so it is found from anywhere."""
    if given is None or str(given).lower() == NONE:
        return None if given is None else NONE
    path = Path(given).expanduser()
    return str(path.resolve() if path.is_dir() else given)


def open_encoder(checkpoint: Checkpoint, image_size: int | None) -> Encoder:
    """Returns the pretrained encoder that a checkpoint holds."""
    from metadeconf.models.hub.encoder import encoder_of  # Slow to import.

    return encoder_of(checkpoint, image_size)


def _loaded(load: Callable[[], Encoder], remedy: str) -> Encoder:
    """Calls `load`, and turns an unavailable checkpoint into an `InputError` with the `remedy`."""
    try:
        return load()
    except UnavailableError as error:
        raise InputError(f"{error} {remedy}") from error
