"""Decodes image files to arrays of one size."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from metadeconf.base.errors import InputError, require

# Height, width and channels, of which there are 1 or 3.
Shape = tuple[int, int, int]
# The value of white in grey images of more than 8 bits, for whole numbers ("I") and floats ("F").
Whites = Mapping[str, float]
MOST_PIXELS = 80_000_000
# Some of Pillow's other formats are decoded by running another program.
_FORMATS = ["PNG", "JPEG", "PPM", "BMP", "GIF", "TIFF", "WEBP"]
# The usual ranges of deep images, whose files do not state one.
_WHITES = (1, 255, 4095, 65535)


def is_image(path: Path) -> bool:
    """Tells whether its name or its content says so.

    A damaged image must not pass for another file.
    """
    if Image.registered_extensions().get(path.suffix.lower()) in _FORMATS:
        return True
    with contextlib.suppress(InputError), _opened(str(path), path):
        return True
    return False


def common_whites(paths: Iterable[Path]) -> dict[str, float]:
    """Returns one scale for all deep images, so that dim ones stay dim.

    It checks every image's size.
    """
    whites: dict[str, float] = {}
    for path in paths:
        with _opened(str(path), path) as image:
            if (kind := image.mode[0]) in "IF":
                whites[kind] = max(whites.get(kind, 0), _white(_grey(image)))
    return whites


def read_image(
    name: str, file: Path | IO[bytes], shape: Shape, whites: Whites | None = None
) -> tuple[np.ndarray, tuple[int, int]]:
    """Returns the pixels, and the width and height that they had."""
    with _opened(name, file) as image:
        return pixels(ImageOps.exif_transpose(image), shape, whites), image.size


def whole_image(path: Path, whites: Whites | None) -> Image.Image:
    """Returns the image upright, in colour and at its own size."""
    with _opened(str(path), path) as image:
        return _flattened(ImageOps.exif_transpose(image), whites).convert("RGB")


def pixels(image: Image.Image, shape: Shape, whites: Whites | None = None) -> np.ndarray:
    height, width, channels = shape
    converted = _flattened(image, whites).convert("L" if channels == 1 else "RGB")
    return np.asarray(converted.resize((width, height), Image.Resampling.LANCZOS)).reshape(shape)


def _flattened(image: Image.Image, whites: Whites | None) -> Image.Image:
    """Returns it opaque and in 8 bits. Without `whites`, a deep image has its own scale."""
    if image.mode[0] in "IF":  # Pillow would clip such grey, and not scale it.
        grey = _grey(image)
        white = whites[image.mode[0]] if whites else _white(grey)
        image = Image.fromarray(np.round(grey.clip(0, white) * 255 / white).astype(np.uint8))
    if image.has_transparency_data:  # Otherwise black strokes on nothing would be all black.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


@contextlib.contextmanager
def _opened(name: str, file: Path | IO[bytes]) -> Iterator[Image.Image]:
    too_large = f"{name} has more than the limit of {MOST_PIXELS:,} pixels; scale it down."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=_FORMATS)
        with image:
            require(image.width * image.height <= MOST_PIXELS, too_large)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not a readable image; get a whole copy.") from error


def _grey(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, float), posinf=0).clip(0)


def _white(grey: np.ndarray) -> float:
    return float(next((white for white in _WHITES if grey.max() <= white), grey.max()))
