"""Decodes image files into one uint8 array."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image
from tqdm import tqdm

from experiments.datasets.sources import File
from metadeconf.sources.images import pixels, read_image

# Height, width and channels.
Shape = tuple[int, int, int]

ENDING = r"\.(?:png|jpe?g|ppm|pgm)"


def read_images(
    files: Mapping[tuple[str, ...], File], shape: Shape
) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """Decodes the files at one shape, and returns the sorted keys and their images."""
    keys = sorted(files)
    places = {key: place for place, key in enumerate(keys)}
    images = np.empty((len(keys), *shape), np.uint8)
    # In the order of storage, since a compressed tar file cannot be read backwards at any speed.
    bar = tqdm(files.items(), "Reading images", unit="image", leave=False, delay=2, disable=None)
    for key, file in bar:
        images[places[key]], _ = read_image(file.name, io.BytesIO(file.read()), shape)
    return keys, images


def resized(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Converts one image's pixels to the size and channels of `shape`."""
    return pixels(Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array), shape)
