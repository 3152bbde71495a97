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
# A round limit on one image, a little below the size at which Pillow suspects a decompression bomb.
MOST_PIXELS = 80_000_000
# Some of Pillow's other formats are decoded by running another program.
_FORMATS = ["PNG", "JPEG", "PPM", "BMP", "GIF", "TIFF", "WEBP"]
# The usual white levels, which the files do not state: 1 for floats, then 8, 12 and 16 bits.
_WHITES = (1, 255, 4095, 65535)


def is_image(path: Path) -> bool:
    """Returns whether a file is an image, by its extension or else its content.

    The extension is enough, so that a damaged image is not mistaken for another kind of file.
    """
    if Image.registered_extensions().get(path.suffix.lower()) in _FORMATS:
        return True
    with contextlib.suppress(InputError), _opened(str(path), path):
        return True
    return False


def common_whites(paths: Iterable[Path]) -> dict[str, float]:
    """Returns a shared white level for all grey images of more than 8 bits.

    One scale for all keeps dim images dim. Opening the images also checks their sizes.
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
    """Returns a file's upright pixels in the given `shape`, and its original width and height."""
    with _opened(name, file) as image:
        return pixels(ImageOps.exif_transpose(image), shape, whites), image.size


def whole_image(path: Path, whites: Whites | None) -> Image.Image:
    """Returns the image upright, in RGB and at its original size."""
    with _opened(str(path), path) as image:
        return _opaque_8_bit(ImageOps.exif_transpose(image), whites).convert("RGB")


def pixels(image: Image.Image, shape: Shape, whites: Whites | None = None) -> np.ndarray:
    """Converts and resizes an image to a uint8 array of the given `shape`."""
    height, width, channels = shape
    converted = _opaque_8_bit(image, whites).convert("L" if channels == 1 else "RGB")
    return np.asarray(converted.resize((width, height), Image.Resampling.LANCZOS)).reshape(shape)


def _opaque_8_bit(image: Image.Image, whites: Whites | None) -> Image.Image:
    """Converts an image to 8 bits per channel, and puts any transparent parts on white.

    Without `whites`, a grey image of more than 8 bits is scaled by a white level guessed from it
    alone.
    """
    if image.mode[0] in "IF":  # Pillow would clip these values instead of scaling them.
        grey = _grey(image)
        white = whites[image.mode[0]] if whites else _white(grey)
        image = Image.fromarray(np.round(grey.clip(0, white) * 255 / white).astype(np.uint8))
    if image.has_transparency_data:  # Otherwise a black line drawing would turn all black.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


@contextlib.contextmanager
def _opened(name: str, file: Path | IO[bytes]) -> Iterator[Image.Image]:
    """Opens an image, and reports one that is damaged or too large as an `InputError`."""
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
    """Returns a grey image's values as floats, with negative and non-finite ones set to 0."""
    return np.nan_to_num(np.asarray(image, float), posinf=0).clip(0)


def _white(grey: np.ndarray) -> float:
    """Guesses the white level: the lowest usual one that covers the image, or else its maximum."""
    return float(next((white for white in _WHITES if grey.max() <= white), grey.max()))
