"""Reads miniImageNet (Vinyals et al.), in the split of Ravi and Larochelle."""

from pathlib import Path

import numpy as np

import metadeconf as md
from experiments.datasets.images import ENDING, read_images
from experiments.datasets.pickles import as_array, as_pixels, as_text, entries, read_pickle
from experiments.datasets.sources import Arrays, File, Source, reading, warn_unless_published
from experiments.datasets.splits import Splits
from experiments.datasets.tables import read_columns
from metadeconf.tools import require

# This is the benchmark's standard image size.
SHAPE = (84, 84, 3)
_LAYOUT = (
    "train.csv, val.csv and test.csv (filename,label) with their images; or "
    "mini-imagenet-cache-{train,val,test}.pkl; or "
    "miniImageNet_category_split_{train_phase_train,val,test}.pickle."
)
# The training classes that share each label, from Appendix D.4 of the paper.
LABEL_SETS = tuple(
    names.split()
    for names in (
        "n07584110 n04243546 n03888605 n03017168 n04251144 n02108551 n02795169 "
        "n03400231 n03476684 n04435653 n02120079 n01910747 n03062245",
        "n03347037 n04509417 n03854065 n02108089 n04067472 n04596742 n01558993 "
        "n04612504 n02966193 n07697537 n01843383 n03838899 n02113712",
        "n04604644 n02105505 n02108915 n03924679 n01704323 n09246464 n04389033 "
        "n03337140 n06794110 n04258138 n02747177 n13054560 n04443257",
        "n13133613 n01770081 n02606052 n02687172 n02101006 n03676483 n04296562 "
        "n02165456 n04515003 n01749939 n02111277 n02823428 n01532829",
        "n02091831 n07747607 n03998194 n02089867 n02074367 n02457408 n04275548 "
        "n03220513 n03527444 n03908618 n03207743 n03047690",
    )
)


def load(place: Path) -> tuple[np.ndarray, np.ndarray, Splits]:
    """Returns the uint8 images, each image's class, and the splits of the classes."""
    with reading(place, _LAYOUT) as source:
        arrays = source.cached("miniimagenet", lambda: _read(source))
        splits = Splits.of(arrays["classes"], arrays["folds"]).checked("class", place)
    sizes = np.bincount(arrays["folds"])
    warn_unless_published(place, "training / validation / test images", sizes, 38400, 9600, 12000)
    return arrays["images"], arrays["classes"], splits


def _read(source: Source) -> Arrays:
    """Reads whichever of the three layouts the source holds."""
    forms = (
        (_from_caches, "mini-imagenet-cache-{}.pkl", "train"),
        (_from_category_splits, "miniImageNet_category_split_{}.pickle", "train_phase_train"),
        (_from_lists, "{}.csv", "train"),
    )
    for read, name, train in forms:
        if source.optional(name.format(train)):
            validation = "validation" if source.optional(name.format("validation")) else "val"
            files = [source.required(name.format(split)) for split in (train, validation, "test")]
            return read(source, files)
    raise md.InputError(f"{source.place} holds no form of miniImageNet with its three splits.")


def _from_lists(source: Source, lists: list[File]) -> Arrays:
    """Reads the layout of image files, with a CSV list for each split."""
    stored = source.find(f"([^/]+){ENDING}")
    listed: dict[tuple[str, ...], tuple[str, int]] = {}
    for fold, file in enumerate(lists):
        table = read_columns(file, ("filename", "label"))
        for line, filename, label in table.itertuples():
            key, where = (Path(filename).stem,), f"Line {line} of {file.name}"
            require(label, f"{where} has no label.")
            require(key in stored, f"{where} lists {filename!r}, which is not in {source.place}.")
            require(
                listed.setdefault(key, (label, fold)) == (label, fold),
                f"{where} lists {filename} again, under another label or split.",
            )
    keys, images = read_images({key: stored[key] for key in stored if key in listed}, SHAPE)
    classes, folds = map(np.array, zip(*(listed[key] for key in keys), strict=True))
    return {"images": images, "classes": classes, "folds": folds}


def _from_caches(source: Source, files: list[File]) -> Arrays:
    """Reads the layout of `mini-imagenet-cache-*.pkl` files."""

    def read(file: File) -> tuple[np.ndarray, np.ndarray]:
        pixels, rows_of = entries(file, read_pickle(file), "image_data", "class_dict")
        images = as_pixels(file, pixels, (None, *SHAPE))
        require(isinstance(rows_of, dict) and rows_of, f"class_dict in {file.name} has no classes.")
        rows = [as_array(file, "row numbers", rows, (None,)) for rows in rows_of.values()]
        order = np.concatenate(rows)
        require(
            np.array_equal(np.sort(order), np.arange(len(images))),
            f"class_dict in {file.name} does not list each of its {len(images)} images once.",
        )
        return images, np.repeat([*map(as_text, rows_of)], [*map(len, rows)])[np.argsort(order)]

    return _joined([*map(read, files)])


def _from_category_splits(source: Source, files: list[File]) -> Arrays:
    """Reads the layout of `miniImageNet_category_split_*.pickle` files."""

    def read(file: File) -> tuple[np.ndarray, np.ndarray]:
        pixels, labels, label_of = entries(
            file, read_pickle(file), "data", "labels", "catname2label"
        )
        images = as_pixels(file, pixels, (None, *SHAPE))
        labels = as_array(file, "labels", labels, (len(images),)).tolist()
        require(isinstance(label_of, dict), f"catname2label in {file.name} is not a dict.")
        numbers = as_array(file, "catname2label values", [*label_of.values()], (None,)).tolist()
        name_of = dict(zip(numbers, map(as_text, label_of), strict=True))
        require(set(labels) <= set(name_of), f"catname2label in {file.name} lacks some labels.")
        return images, np.array([name_of[label] for label in labels])

    return _joined([*map(read, files)])


def _joined(splits: list[tuple[np.ndarray, np.ndarray]]) -> Arrays:
    """Concatenates the three splits' images and classes, and numbers their folds."""
    images, classes = map(np.concatenate, zip(*splits, strict=True))
    folds = np.repeat(np.arange(len(splits)), [len(names) for _, names in splits])
    return {"images": images, "classes": classes, "folds": folds}
