"""Decodes image files into one uint8 array."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image
from tqdm import tqdm

from experiments.datasets.sources import File
from metadeconf.errors import InputError

# Height, width and channels, of which there are 1 or 3.
Shape = tuple[int, int, int]
ENDING = r"\.(?:png|jpe?g|ppm|pgm)"


def read_images(
    files: Mapping[tuple[str, ...], File], shape: Shape
) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """The sorted keys, and their images."""
    keys = sorted(files)
    places = {key: place for place, key in enumerate(keys)}
    images = np.empty((len(keys), *shape), np.uint8)
    # In the order of storage, since a compressed tar file cannot be read backwards at any speed.
    for key, file in tqdm(files.items(), "Reading images", unit="image", leave=False, delay=2):
        try:
            with Image.open(io.BytesIO(file.read()), formats=["PNG", "JPEG", "PPM"]) as image:
                images[places[key]] = _pixels(image, shape)
        except InputError:
            raise
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"{file.name} is not a readable image; get a whole copy.") from error
    return keys, images


def resized(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    return _pixels(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), shape)


def _pixels(image: Image.Image, shape: Shape) -> np.ndarray:
    height, width, channels = shape
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    converted = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(converted.resize((width, height), Image.Resampling.LANCZOS)).reshape(shape)
