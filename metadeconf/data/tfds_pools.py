"""Reads a data set of TensorFlow Datasets into memory, without TensorFlow."""

import functools
import importlib.util
import io
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metadeconf.base.errors import InputError, require, require_choice

# A TFRecord is an 8-byte length and its checksum, then that many bytes and their checksum.
_RECORD_HEADER, _CHECKSUM_BYTES = struct.Struct("<Q4x"), 4
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # By the number of channels.


class TaskPool(NamedTuple):
    """Holds examples for `class_sampler(x, y)` or `task_sampler(x, y, tasks)`.

    Attributes:
        x: The inputs, `[examples, ...]`.
        y: Each example's label.
        tasks: Each example's task, or None.
    """

    x: np.ndarray
    y: np.ndarray
    tasks: np.ndarray | None = None


def from_tfds(
    name: str,
    *,
    input: str,
    label: str,
    task: str | None = None,
    split: str = "all",
    data_dir: str | os.PathLike[str] | None = None,
    transform: Callable[[np.ndarray], np.ndarray] | None = None,
) -> TaskPool:
    """Reads a data set of TensorFlow Datasets into memory.

    A `ClassLabel` feature gives its names. Reading needs no TensorFlow. A data set that is not yet
    prepared is downloaded and prepared, which needs the `tfds` extra.

    Args:
        name: As for `tfds.load`, such as "coil100".
        input: The feature that becomes `x`. Write a nested one as "outer/inner".
        label: The feature that becomes `y`.
        task: The feature that tells which task an example belongs to, if any.
        split: "all", one split, or several joined by "+". Some data sets' splits overlap, so "all"
            repeats examples: for "omniglot", give "train+test".
        data_dir: TFDS's data folder; its own default if unset.
        transform: Applied to each input as it is read, for example to shrink an image.

    Returns:
        A `TaskPool`.

    Example:
        >>> import metadeconf as md
        >>> features = {"input": "image", "label": "angle", "task": "object_id"}
        >>> pool = md.data.from_tfds("coil100", **features)  # doctest: +SKIP
    """
    from tqdm import tqdm  # The core runs with JAX's own packages alone.

    builder = _prepared(name, data_dir)
    features, splits = builder.info.features, builder.info.splits
    wanted = [input, label] + ([] if task is None else [task])
    available = dict(_leaves(features))
    for feature in wanted:
        require_choice(f"{name} feature", feature, available)
    chosen = list(splits) if split == "all" else split.split("+")
    for part in chosen:
        require_choice(f"{name} split", part, splits)

    columns: list[list[Any]] = [[] for _ in wanted]
    for part in chosen:
        examples = _examples(builder, part)
        total = splits[part].num_examples
        for example in tqdm(examples, f"Reading {name}", total, leave=False, delay=2, disable=None):
            values = dict(_leaves(example))
            if transform:
                values[input] = transform(values[input])
            for column, feature in zip(columns, wanted, strict=True):
                column.append(values[feature])
    arrays = (
        _as_array(feature, available[feature], column)
        for feature, column in zip(wanted, columns, strict=True)
    )
    return TaskPool(*arrays)


def _prepared(name: str, data_dir: Any) -> Any:
    """Returns the data set's TFDS builder, after downloading and preparing it if need be."""
    import tensorflow_datasets as tfds  # Slow to import, and seldom needed.
    from google.protobuf.json_format import ParseError

    try:
        builder = tfds.builder(name, data_dir=data_dir and os.fspath(Path(data_dir).expanduser()))
    except tfds.core.registered.DatasetNotFoundError:
        raise InputError(f"TFDS has no data set {name!r}; check the name and data_dir.") from None
    except (ValueError, OSError, ParseError) as error:
        raise InputError(f"TFDS cannot open {name} ({error}); check its folder's files.") from error
    if builder.is_prepared():
        return builder
    require(
        importlib.util.find_spec("tensorflow"),
        f"{name} is not prepared in {builder.data_dir}, and preparing it needs TensorFlow. Install "
        'the tfds extra (pip install ".[tfds]" in a clone), or give a data_dir that has it.',
    )
    try:
        builder.download_and_prepare()
    except (OSError, tfds.download.DownloadError) as error:
        raise InputError(
            f"Preparing {name} in {builder.data_dir} failed ({error}); try again, or give a "
            "data_dir that has it."
        ) from error
    return builder


def _examples(builder: Any, split: str) -> Iterator[Any]:
    """Yields a split's decoded examples, and raises `InputError` for missing or damaged files."""
    from google.protobuf.message import DecodeError

    info, count = builder.info, 0
    file_format = info.file_format.value if info.file_format else "tfrecord"
    decoders = _image_decoders(info.features)
    try:
        if file_format == "tfrecord":  # TFDS reads its default format only through TensorFlow.
            records = (record for path in info.splits[split].filepaths for record in _records(path))
            decode = functools.partial(info.features.deserialize_example_np, decoders=decoders)
            examples = map(decode, records)
        else:
            examples = iter(builder.as_data_source(split, decoders=decoders))
        for example in examples:
            count += 1
            yield example
        if count != info.splits[split].num_examples:
            raise EOFError(f"{count} of {info.splits[split].num_examples} examples are there")
    except (OSError, EOFError, RuntimeError, ValueError, struct.error, DecodeError) as error:
        raise InputError(
            f"The {split} files in {builder.data_dir} are missing, truncated or damaged ({error}); "
            "delete that folder, and prepare the data set again."
        ) from error


def _image_decoders(features: Any) -> dict[str, Any]:
    """Returns a Pillow decoder for each uint8 image feature, nested as the features are.

    Without TensorFlow, TFDS's own decoder reads a 1-bit image as 0 and 1, and a palette image as
    indices.
    """
    import tensorflow_datasets as tfds
    from PIL import Image

    class Pixels(tfds.decode.SkipDecoding):
        def decode_example_np(self, encoded: bytes) -> np.ndarray:
            mode = _IMAGE_MODES[self.feature.shape[-1]]
            with Image.open(io.BytesIO(encoded), formats=["PNG", "JPEG", "GIF", "BMP"]) as image:
                return np.atleast_3d(np.asarray(image.convert(mode)))

    decoders: dict[str, Any] = {}
    for name, feature in features.items():
        if isinstance(feature, tfds.features.FeaturesDict):
            decoders[name] = _image_decoders(feature)
        elif (
            isinstance(feature, tfds.features.Image)
            and feature.np_dtype == np.uint8
            and feature.shape[-1] in _IMAGE_MODES
        ):
            decoders[name] = Pixels()
    return decoders


def _records(path: Any) -> Iterator[bytes]:
    """Yields the bytes of each record in a TFRecord file, without verifying checksums."""
    bytes_left = path.stat().length
    with path.open("rb") as file:
        while bytes_left:
            (length,) = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
            bytes_left -= _RECORD_HEADER.size + length + _CHECKSUM_BYTES
            if bytes_left < 0:
                raise EOFError(f"{path.name} ends within a record")
            yield file.read(length + _CHECKSUM_BYTES)[:length]


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of a nested mapping with their paths, such as "outer/inner"."""
    for key, value in tree.items():
        if hasattr(value, "items"):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _as_array(name: str, feature: Any, values: list[Any]) -> np.ndarray:
    """Stacks one feature's values, with bytes decoded and class numbers replaced by names."""
    require(
        len({np.shape(value) for value in values}) == 1,
        f"The examples' {name} differ in shape; pass a transform that gives all the same one.",
    )
    array = np.array([value.decode() if isinstance(value, bytes) else value for value in values])
    if not hasattr(feature, "num_classes"):
        return array
    require((array >= 0).all(), f"Some examples have no {name}; choose a split that has it.")
    return np.array(feature.names)[array]
