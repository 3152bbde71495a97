"""Finds a data set's folder, and fetches the archives that it lacks."""

import http.client
import os
import shutil
import urllib.request
import zipfile
from pathlib import Path

from tqdm import tqdm

import metadeconf as md
from experiments.datasets.sources import ARCHIVE_ERRORS
from metadeconf.tools import cache_folder, replacing

# A download fails once the server has been silent for this long, which is a rule of thumb.
_TIMEOUT_SECONDS = 60


def data_folder(given: str | None, name: str) -> Path:
    """Returns the `given` folder, or else `name` under `$METADECONF_DATA` or the user's cache."""
    root = os.environ.get("METADECONF_DATA") or cache_folder()
    return Path(given) if given else Path(root, name).expanduser()


def download_archive(url: str, path: Path) -> None:
    """Fetches a zip archive. It appears at `path` only once it is whole."""
    try:
        with (
            replacing(path) as draft,
            draft.open("w+b") as file,
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        ):
            size = int(response.headers.get("Content-Length", 0)) or None
            with tqdm.wrapattr(
                response, "read", total=size, desc=path.name, disable=None
            ) as stream:
                shutil.copyfileobj(stream, file)
            if zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
    except (*ARCHIVE_ERRORS, ValueError, http.client.HTTPException) as error:
        raise md.InputError(
            f"{path} is missing, and downloading {url} failed ({error}). Try again, put the "
            "file there yourself, or point --data_dir at the folder that has it."
        ) from error
