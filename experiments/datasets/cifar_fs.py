"""Reads CIFAR-100 (Krizhevsky) in the few-shot split of Bertinetto et al."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import metadeconf as md
from experiments.datasets.images import ENDING, read_images
from experiments.datasets.sources import Arrays, File, Source, reading, warn_unless_published
from experiments.datasets.splits import FOLD_PATTERN, FOLDS, Splits
from metadeconf.tools import replacing, require

# This is CIFAR-100's own image size.
SHAPE = (32, 32, 3)
_LAYOUT = "{train,val,test}/<class>/*.png, or <class>/*.png with the class names of CIFAR-100."
# The other 64 classes are for training.
_VALIDATION = (
    "beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle "
    "otter sea shark television tractor"
)
_TEST = (
    "baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail "
    "sweet_pepper table telephone wardrobe whale woman worm"
)


def load(place: Path) -> tuple[np.ndarray, np.ndarray, Splits]:
    """Returns the uint8 images, each image's class, and the splits of the classes."""
    with reading(place, _LAYOUT) as source:
        arrays = source.cached("cifar_fs", lambda: _read(source))
        splits = Splits.of(arrays["classes"], arrays["folds"]).checked("class", place)
    warn_unless_published(place, "classes in its splits", map(len, splits), 64, 16, 20)
    return arrays["images"], arrays["classes"], splits


def load_tfds(data_dir: str | None) -> tuple[np.ndarray, np.ndarray, Splits]:
    """Returns the same as `load`, from TFDS's `cifar100`."""
    # TFDS splits by image, so both of its splits hold every class.
    images, classes, _ = md.data.from_tfds(
        "cifar100", input="image", label="label", data_dir=data_dir
    )
    return images, classes, Splits.of(classes, published_folds(classes))


def published_folds(classes: np.ndarray) -> np.ndarray:
    """Returns each example's fold number in the split of Bertinetto et al."""
    held_out = [np.isin(classes, names.split()) for names in (_VALIDATION, _TEST)]
    return np.select(held_out, [FOLDS["val"], FOLDS["test"]], FOLDS["train"])


def unpack(place: Path, folder: Path) -> None:
    """Copies the image files into `folder`, as `known/<class>/` and `test/<class>/`."""
    with reading(place, _LAYOUT) as source:
        found = _image_files(source)
        for (_, name, stem), fold, file in zip(
            found, _folds(list(found)), found.values(), strict=True
        ):
            part = "test" if fold == FOLDS["test"] else "known"
            with replacing(folder / part / name.lower() / f"{stem}.png") as draft:
                draft.write_bytes(file.read())


def _read(source: Source) -> Arrays:
    """Decodes all images, with their classes and folds."""
    keys, images = read_images(_image_files(source), SHAPE)
    return {"images": images, "classes": np.char.lower(np.array(keys))[:, 1], "folds": _folds(keys)}


def _image_files(source: Source) -> dict[tuple[str, ...], File]:
    """Finds the image files, keyed by fold folder, class and stem. The fold folder may be ""."""
    image = f"([^/]+)/([^/]+){ENDING}"
    found = source.find(f"{FOLD_PATTERN}/{image}") or source.find(f"(){image}")
    require(found, f"{source.place} has no images laid out as expected.")
    return found


def _folds(keys: Sequence[tuple[str, ...]]) -> np.ndarray:
    """Returns each image's fold number, from its folder or else from the published split."""
    folders, classes, _ = np.char.lower(np.array(keys)).T
    return np.array([FOLDS[name] for name in folders]) if folders[0] else published_folds(classes)
