"""Reads objects seen from many angles: the pose data of Yin et al., and COIL-100."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import metadeconf as md
from experiments.datasets.images import ENDING, read_images, resized
from experiments.datasets.pickles import as_array, as_pixels, read_pickle
from experiments.datasets.sources import Arrays, File, Source, reading, warn_unless_published
from experiments.datasets.splits import Splits, shuffled
from metadeconf.tools import require

# Labels run from 0 to this over one turn, as in Yin et al.
TURN = 10.0
# The pose images are published at this size, and COIL-100's are shrunk to half their side.
POSE_SHAPE, COIL_SHAPE = (128, 128, 1), (64, 64, 1)
_POSE_LAYOUT = (
    "train_data_ins.pkl and val_data_ins.pkl (or without _ins), each a pair of images "
    "[objects, views, 128, 128] and labels [objects, views, 3] that end in the angle / 2π."
)
_COIL_LAYOUT = "coil-100.zip or its files, named obj<number>__<degrees>.png."
# The shares of the objects that are held out. They are our choices.
_POSE_VALIDATION_SHARE = 8 / 50
_COIL_VALIDATION_SHARE, _COIL_TEST_SHARE = 0.1, 0.2


class Poses(NamedTuple):
    """Grey uint8 images, each one's angle from 0 to `TURN` and object, and the objects' splits."""

    images: np.ndarray
    angles: np.ndarray
    objects: np.ndarray
    splits: Splits


def load_pose(place: Path) -> Poses:
    """Reads the pose data of Yin et al.

    The file named val holds the test objects. Validation objects come from the other one.
    """
    with reading(place, _POSE_LAYOUT) as source:
        plain = source.optional(r"train_data\.pkl") and not source.optional(r"train_data_ins\.pkl")
        suffix = "" if plain else "_ins"
        known, held_out = (
            _read_pickle(source.required(f"{name}_data{suffix}.pkl")) for name in ("train", "val")
        )
        images, angles = (
            np.concatenate([np.concatenate(part) for part in parts])
            for parts in zip(known, held_out, strict=True)
        )
        require(
            _objects(known[0]).isdisjoint(_objects(held_out[0])),
            f"The two files in {place} share an object, which would flatter the test.",
        )
    sizes = (len(known[0]), len(held_out[0]))
    warn_unless_published(place, "objects in its train / val files", sizes, 50, 15)
    views = [len(part) for part in (*known[1], *held_out[1])]
    names = np.arange(len(views))
    mixed = shuffled(names[: len(known[0])])
    validation = max(round(len(mixed) * _POSE_VALIDATION_SHARE), 1)
    splits = Splits(mixed[validation:], mixed[:validation], names[len(mixed) :])
    return Poses(images[..., None], angles, np.repeat(names, views), splits)


def load_coil(place: Path) -> Poses:
    """Reads COIL-100 from its archive or its image files."""
    with reading(place, _COIL_LAYOUT) as source:
        arrays = source.cached("coil100", lambda: _read_coil(source))
    warn_unless_published(place, "images", [len(arrays["images"])], 7200)
    return _coil_poses(**arrays)


def load_coil_tfds(data_dir: str | None) -> Poses:
    """Reads COIL-100 from TFDS."""
    images, degrees, names = md.data.from_tfds(
        "coil100",
        input="image",
        label="angle",
        task="object_id",
        data_dir=data_dir,
        transform=lambda pixels: resized(pixels, COIL_SHAPE),
    )
    return _coil_poses(images, degrees, np.char.lstrip(np.asarray(names), "obj").astype(int))


def _read_pickle(file: File) -> tuple[np.ndarray, np.ndarray]:
    """Returns one pose file's images and angles, both indexed by object and view."""
    content = read_pickle(file)
    require(
        isinstance(content, list | tuple) and len(content) == 2,
        f"{file.name} is not a pair of images and labels.",
    )
    images = as_pixels(file, content[0], (None, None, *POSE_SHAPE[:2]))
    turns = as_array(file, "labels", content[1], (*images.shape[:2], 3))[..., -1]
    require(
        turns.min() >= 0 and turns.max() <= 1,
        f"The angles in {file.name} run from {turns.min():g} to {turns.max():g}, not 0 to 1.",
    )
    return images, turns * TURN


def _objects(images: np.ndarray) -> set[frozenset[bytes]]:
    """Returns each object as the set of its views' bytes, so that copies can be found."""
    return {frozenset(view.tobytes() for view in views) for views in images}


def _read_coil(source: Source) -> Arrays:
    """Decodes COIL-100's images, and reads each one's object and angle from its file name."""
    found = source.find(rf"obj0*(\d+)__0*(\d{{1,3}}){ENDING}")
    require(found, f"{source.place} has no images named as expected.")
    keys, images = read_images(found, COIL_SHAPE)
    objects, degrees = np.array(keys, int).T
    return {"images": images, "degrees": degrees, "objects": objects}


def _coil_poses(images: np.ndarray, degrees: np.ndarray, objects: np.ndarray) -> Poses:
    """Sorts COIL-100's images, scales their angles, and splits the objects."""
    order, mixed = np.lexsort((degrees, objects)), shuffled(np.unique(objects))
    shares = (_COIL_TEST_SHARE, _COIL_VALIDATION_SHARE)
    test, validation, train = np.split(
        mixed, np.cumsum([max(round(len(mixed) * share), 1) for share in shares])
    )
    angles = degrees[order] % 360 * (TURN / 360)
    return Poses(images[order], angles, objects[order], Splits(train, validation, test))
