"""Reads Omniglot (Lake, Salakhutdinov and Tenenbaum) from its publishers' archives, or TFDS."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import metadeconf as md
from experiments.datasets.downloads import download_archive
from experiments.datasets.images import read_images, resized
from experiments.datasets.sources import Arrays, Source, reading
from experiments.datasets.splits import Splits, shuffled
from metadeconf.tools import require

URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
ARCHIVES = ("images_background.zip", "images_evaluation.zip")
# Images are shrunk to the size that few-shot benchmarks use.
SHAPE = (28, 28, 1)
# The data set has this many characters. The test count is that of Vinyals et al., and the
# validation count is our choice.
CHARACTERS, VALIDATION_CHARACTERS, TEST_CHARACTERS = 1623, 180, 423
_LAYOUT = "<alphabet>/characterNN/*.png in each archive. A missing archive is downloaded."


class Omniglot(NamedTuple):
    """Images as uint8 `[examples, 28, 28, 1]` with ink bright, and each one's character."""

    images: np.ndarray
    characters: np.ndarray


def load(folder: Path, url: str = URL) -> Omniglot:
    """Reads the archives in `folder`, and first downloads any that is missing from `url`."""
    parts = []
    for name in ARCHIVES:
        if not (folder / name).exists():
            download_archive(f"{url.rstrip('/')}/{name}", folder / name)
        with reading(folder / name, _LAYOUT) as source:
            parts.append(Omniglot(**source.cached("omniglot", lambda: _decode(source))))
    shared = np.intersect1d(parts[0].characters, parts[1].characters)
    require(
        not shared.size,
        f"Both archives in {folder} hold {', '.join(shared[:1])}, so one is a copy of the other. "
        "Delete them, so that they are downloaded again.",
    )
    return Omniglot(*map(np.concatenate, zip(*parts, strict=True)))


def load_tfds(data_dir: str | None) -> Omniglot:
    """Returns the same as `load`, from TFDS's `omniglot`."""
    parts = []
    for part in ("train", "test"):
        images, numbers, alphabets = md.data.from_tfds(
            "omniglot",
            input="image",
            label="alphabet_char_id",
            task="alphabet",
            split=part,
            data_dir=data_dir,
            transform=lambda pixels: 255 - resized(pixels, SHAPE),
        )
        names = np.char.add(np.asarray(alphabets), np.char.mod("/character%02d", numbers + 1))
        order = np.argsort(names, kind="stable")
        parts.append((images[order], names[order]))
    return Omniglot(*map(np.concatenate, zip(*parts, strict=True)))


def split(characters: np.ndarray, train_classes: int | None = None) -> Splits:
    """Splits the characters 1,020 / 180 / 423, or a partial copy in those proportions.

    The test characters are the last ones in the archives, which are those of Vinyals et al. The
    rest are shuffled once, the same way for every run. `train_classes` limits the number of
    training characters.
    """
    ordered = np.array(list(dict.fromkeys(characters)))
    test, validation = (
        round(len(ordered) * count / CHARACTERS)
        for count in (TEST_CHARACTERS, VALIDATION_CHARACTERS)
    )
    known = len(ordered) - test
    mixed = shuffled(ordered[:known])
    train = mixed[validation:]
    require(
        (train_classes or 0) <= len(train),
        f"--train_classes is {train_classes}, but there are {len(train)} training characters; "
        "ask for no more than that.",
    )
    return Splits(train[:train_classes], mixed[:validation], ordered[known:])


def reoriented(
    images: np.ndarray, characters: np.ndarray, splits: Splits, count: int
) -> tuple[np.ndarray, np.ndarray, Splits]:
    """Makes `count` classes of each training character: its quarter turns, then their mirrors."""
    known = np.isin(characters, splits.train)
    pictures, names, train = [images], [characters], [splits.train]
    for way in range(1, count):
        turned = np.rot90(images[known], way, axes=(1, 2))
        pictures.append(turned if way < 4 else turned[:, :, ::-1])
        names.append(np.char.add(characters[known], f"/{way}"))
        train.append(np.char.add(splits.train, f"/{way}"))
    more = splits._replace(train=np.concatenate(train))
    return np.concatenate(pictures), np.concatenate(names), more


def _decode(source: Source) -> Arrays:
    """Decodes one archive's images, inverted so that ink is bright, with their characters."""
    found = source.find(r"([^/]+/character\d+)/([^/]+)\.png")
    require(found, f"{source.place} has no images laid out as expected.")
    keys, images = read_images(found, SHAPE)
    return {"images": 255 - images, "characters": np.array([character for character, _ in keys])}
