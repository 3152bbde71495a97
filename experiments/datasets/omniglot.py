"""Reads Omniglot (Lake, Salakhutdinov and Tenenbaum) from its publishers' two archives."""

import io
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from experiments.datasets.downloads import ARCHIVE_ERRORS, download_archive
from metadeconf.data.cache import cached, digest
from metadeconf.errors import InputError, require
from metadeconf.files import cache_folder

URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
ARCHIVES = ("images_background.zip", "images_evaluation.zip")
SIDE = 28
CHARACTERS, VALIDATION_CHARACTERS, TEST_CHARACTERS = 1623, 180, 423

# Raise this when the same archives would give other arrays, so that old caches are not read.
_RECIPE = 1
# Names that start with a dot are the litter that macOS adds to archives.
_IMAGE = re.compile(r"(?:^|/)([^/]+/character\d+)/[^/.][^/]*\.png$", re.IGNORECASE)
_REMEDY = "Delete it, so that it is downloaded again, or replace it with a whole copy."


class Omniglot(NamedTuple):
    """Images as uint8 `[examples, 28, 28, 1]` with ink bright, and each one's character."""

    images: np.ndarray
    characters: np.ndarray


class Splits(NamedTuple):
    """The characters in each split."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def load(folder: Path, url: str = URL) -> Omniglot:
    """Reads the archives in `folder`, and first downloads any that is missing from `url`."""
    parts = []
    for name in ARCHIVES:
        if not (folder / name).exists():
            download_archive(f"{url.rstrip('/')}/{name}", folder / name)
        parts.append(_read_archive(folder / name))
    shared = np.intersect1d(parts[0].characters, parts[1].characters)
    require(
        not shared.size,
        f"Both archives in {folder} hold {', '.join(shared[:1])}, so one is a copy of the other. "
        "Delete them, so that they are downloaded again.",
    )
    return Omniglot(*map(np.concatenate, zip(*parts, strict=True)))


def split(characters: np.ndarray, train_classes: int | None = None) -> Splits:
    """Splits the characters 1,020 / 180 / 423, or a partial copy in those proportions.

    The test characters are the last ones in the archives, which are those of Vinyals et al. The
    rest are shuffled once, the same way for every run. `train_classes` keeps only so many.
    """
    ordered = np.array(list(dict.fromkeys(characters)))
    test, validation = (
        round(len(ordered) * count / CHARACTERS)
        for count in (TEST_CHARACTERS, VALIDATION_CHARACTERS)
    )
    known = len(ordered) - test
    # RandomState's stream is frozen, unlike Generator's, so the split outlives NumPy upgrades.
    shuffled = np.random.RandomState(0).permutation(ordered[:known])
    train = shuffled[validation:]
    require(
        (train_classes or 0) <= len(train),
        f"--train_classes is {train_classes}, but there are {len(train)} training characters; "
        "ask for no more than that.",
    )
    return Splits(train[:train_classes], shuffled[:validation], ordered[known:])


def _read_archive(path: Path) -> Omniglot:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). {_REMEDY}") from error
    cache = cache_folder() / f"omniglot-{digest(_RECIPE, content)}.npz"
    return Omniglot(**cached(cache, lambda: _decode(path, content)._asdict()))


def _decode(path: Path, content: bytes) -> Omniglot:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            found = sorted(
                (match[1], name) for name in archive.namelist() if (match := _IMAGE.search(name))
            )
            progress = tqdm(found, desc=f"Reading {path.name}", unit="image", leave=False)
            images = [_shrink(path, name, archive.read(name)) for _, name in progress]
    except ARCHIVE_ERRORS as error:
        raise InputError(f"{path} is truncated or damaged ({error}). {_REMEDY}") from error
    require(found, f"{path} has no images laid out as <alphabet>/characterNN/*.png. {_REMEDY}")
    return Omniglot(np.stack(images)[..., None], np.array([character for character, _ in found]))


def _shrink(path: Path, name: str, content: bytes) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            small = image.convert("L").resize((SIDE, SIDE), Image.Resampling.LANCZOS)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} holds {name}, which is not a readable PNG. {_REMEDY}") from error
    return 255 - np.asarray(small)
