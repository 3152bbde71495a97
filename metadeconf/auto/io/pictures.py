"""Lists a folder of images as a table, and decodes images to one size."""

from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from tqdm import tqdm

from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.table import Table, counted, listed
from metadeconf.errors import InputError, require
from metadeconf.files import files_under

FILE, CLASS = "file", "class"
# Height, width and channels, of which there are 1 or 3.
Shape = tuple[int, int, int]
_FORMATS = ["PNG", "JPEG", "PPM", "BMP", "GIF", "TIFF", "WEBP"]
_ENDINGS = {".png", ".jpg", ".jpeg", ".ppm", ".pgm", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
# The usual ranges of images with more than 8 bits, whose files do not state one.
_WHITES = (1, 255, 4095, 65535)


def list_images(folder: Path) -> Table:
    """A row for each image. Its class is the path of the folder that holds it."""
    images: list[str] = []
    others: list[str] = []
    for path in files_under(folder):
        name = path.relative_to(folder).as_posix()
        (images if path.suffix.lower() in _ENDINGS else others).append(name)
        check_limit(str(folder), "images", len(images) + len(others))
    require(
        images, f"{folder} holds no images; give a table, or a folder of images for each class."
    )
    frame = pd.DataFrame({FILE: sorted(images)}, index=range(1, len(images) + 1))
    frame[CLASS] = [name.rpartition("/")[0] for name in frame[FILE]]
    notes = []
    if others:
        skipped = counted(len(others), "file")
        notes = [f"{folder}: {skipped} of other kinds, skipped: {listed(sorted(others))}."]
    return Table(str(folder), frame, notes, folder=folder)


def load_images(table: Table, side: int) -> np.ndarray:
    """The images of `list_images` in colour, `[rows, side, side, 3]`."""
    require(table.folder, f"The model reads images, and {table.name} is a table; give a folder.")
    shape, files = (side, side, 3), table.cells(FILE)
    check_limit(
        f"At this size, {table.name}", "bytes", len(files) * side**2 * 3, "lower --image-size"
    )
    images, oblong = np.empty((len(files), *shape), np.uint8), np.zeros(len(files), bool)
    for row, name in enumerate(tqdm(files, "Reading images", unit="image", leave=False, delay=2)):
        path = Path(table.folder or "", name)
        images[row], (width, height) = read_image(str(path), path, shape)
        oblong[row] = width != height
    table.count(files, oblong, "with an image that is not square, stretched to fit")
    return images


def read_image(
    name: str, file: Path | IO[bytes], shape: Shape
) -> tuple[np.ndarray, tuple[int, int]]:
    """The pixels, and the width and height that they had."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            check_limit(name, "pixels", image.width * image.height, "scale it down")
            return pixels(ImageOps.exif_transpose(image), shape), image.size
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has more than the limit of pixels; scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not a readable image; get a whole copy.") from error


def pixels(image: Image.Image, shape: Shape) -> np.ndarray:
    height, width, channels = shape
    if image.mode.startswith(("I", "F")):  # Pillow would clip such grey, and not scale it.
        grey = np.nan_to_num(np.asarray(image, float), posinf=0).clip(0)
        white = next((white for white in _WHITES if grey.max() <= white), grey.max())
        image = Image.fromarray(np.round(grey * 255 / white).astype(np.uint8))
    if image.has_transparency_data:  # Otherwise black strokes on nothing would be all black.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    converted = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(converted.resize((width, height), Image.Resampling.LANCZOS)).reshape(shape)
