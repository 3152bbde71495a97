"""Reads the classes and pixels of a folder of images, from the table that lists its files."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
from tqdm import tqdm

from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.reading import CLASS, FILE
from metadeconf.auto.io.table import Table
from metadeconf.base.errors import require
from metadeconf.base.phrases import listed
from metadeconf.sources.images import Whites, read_image

# Matches the name of a split's folder, such as train, val_images or fold-2.
_SPLIT = re.compile(
    r"(?i)(?:.*[-_ ]|meta)?(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?"
    r"|background|hold-?out|(?:fold|split)[-_ ]?\d+)(?:[-_ ]?(?:set|data|images?|\d+))?"
)


def pool_splits(table: Table) -> None:
    """Removes split folders, such as train/ and test/, from the class names, in place.

    Otherwise a class that is in both would count as two, and could be tested on after it was
    trained on.
    """
    paths = {name: name.split("/") for name in table.frame[CLASS].unique()}
    for level in reversed(range(max(map(len, paths.values())))):
        names = {parts[level] for parts in paths.values() if len(parts) > level}
        splits = set(filter(_SPLIT.fullmatch, names))
        # Among vehicles, "train" is a class, and so are "toy_train" and "steam_train".
        kinds = {_SPLIT.sub(r"\1", name).lower() for name in splits}
        if len(kinds) > 1 and len(splits) > len(names) / 2 and max(map(len, paths.values())) > 1:
            for parts in paths.values():
                if splits.intersection(parts[level : level + 1]):
                    del parts[level]
            table.notes.append(
                f"{table.name}: the folders {listed(sorted(splits))} are taken as splits, and "
                "their images are pooled by class."
            )
    table.frame[CLASS] = table.frame[CLASS].map({old: "/".join(new) for old, new in paths.items()})
    ends = Counter(parts[-1] for parts in set(map(tuple, paths.values())) if parts)
    if repeated := sorted(name for name, count in ends.items() if count > 1):
        table.notes.append(
            f"{table.name}: subfolders named {listed(repeated)} stand in several folders, and each "
            "is a class of its own. If they are one class, that flatters the scores; merge them."
        )


def in_class_order(table: Table) -> None:
    """Sorts the rows as they would be without any split folders."""
    keys = table.frame[CLASS] + "/" + table.frame[FILE].map(lambda name: name.rpartition("/")[2])
    table.frame = table.frame.loc[keys.str.lstrip("/").sort_values(kind="stable").index]


def image_paths(table: Table) -> list[Path]:
    """Returns the path of each row's image, and refuses a table that is not a folder."""
    require(table.folder, f"The model reads images, and {table.name} is a table; give a folder.")
    return [Path(table.folder or "", name) for name in table.cells(FILE)]


def check_room(table: Table, side: int) -> None:
    """Refuses a folder whose pixels, at this image size, would exceed the limit on memory."""
    size = len(table) * side**2 * 3
    check_limit(f"At this size, {table.name}", "bytes", size, "lower --image-size")


def load_images(table: Table, side: int, whites: Whites | None) -> np.ndarray:
    """Returns the images in colour, `[rows, side, side, 3]`."""
    check_room(table, side)
    shape, paths = (side, side, 3), image_paths(table)
    images, oblong = np.empty((len(paths), *shape), np.uint8), np.zeros(len(paths), bool)
    progress = tqdm(paths, "Reading images", unit="image", leave=False, delay=2, disable=None)
    for row, path in enumerate(progress):
        images[row], (width, height) = read_image(str(path), path, shape, whites)
        oblong[row] = width != height
    table.count(table.cells(FILE), oblong, "with an image that is not square, stretched to fit")
    return images
