"""Helpers for paths, the cache folder, atomic writes and versioned JSON manifests."""

import contextlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metadeconf.base.errors import DamageError, require

# The names of the saved model, the results and the run's manifest in a work directory.
MODEL, RESULTS, RUN = "model", "results.json", "run.json"
# Names that start like these are hidden files, or an operating system's or file server's clutter.
_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` as a `Path`, with "~" expanded.

    It refuses a URL such as gs://bucket, which `Path` would take for a local folder.
    """
    require(
        not re.match(r"[A-Za-z][A-Za-z\d+.-]+:/", os.fspath(path)),
        f"{path} is no local path; mount that storage as a folder, or use a local one and copy it.",
    )
    return Path(path).expanduser()


def require_free(folder: Path) -> None:
    """Raises an `InputError` unless `folder` is absent or empty."""
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} is in use; save to a new folder, or delete that one first.",
    )


def cache_folder() -> Path:
    """Returns the library's cache folder, which may not exist yet.

    It is the environment variable `METADECONF_CACHE`, or else the platform's usual place.

    Example:
        >>> import os
        >>> from unittest import mock
        >>> from metadeconf import tools
        >>> with mock.patch.dict(os.environ, METADECONF_CACHE="scratch"):
        ...     print(tools.cache_folder())
        scratch
    """
    import platformdirs  # The core runs with JAX's own packages alone.

    folder = os.environ.get("METADECONF_CACHE") or platformdirs.user_cache_dir("metadeconf")
    return local_path(folder)


def files_under(folder: Path) -> Iterator[Path]:
    """Yields the files in a folder and its subfolders, in a fixed order.

    It follows links, but enters no folder twice. It skips hidden names, such as those that macOS
    adds.
    """
    entered = {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True):
        found = [Path(parent, name) for name in sorted(folders) if not name.startswith(_HIDDEN)]
        folders.clear()
        for path in sorted(found, key=Path.is_symlink):  # A real folder wins over a link.
            if path.resolve() not in entered:
                entered.add(path.resolve())
                folders.append(path.name)
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith(_HIDDEN))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Writes a file or folder atomically, so that a killed process never leaves half of it.

    Args:
        path: The file to write or replace, or a folder that is absent or empty. Missing parent
            folders are created.

    Yields:
        A temporary path with the same ending, which is moved to `path` if the block succeeds.

    Example:
        >>> import pathlib, tempfile
        >>> from metadeconf import tools
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "notes.txt")
        ...     with tools.replacing(path) as draft:
        ...         _ = draft.write_text("whole")
        ...         print(path.exists())
        ...     print(path.read_text())
        False
        whole
    """
    path = path.resolve()  # A symbolic link stays, and what it points to is replaced.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Writes indented JSON atomically.

    Args:
        path: The file to write or replace. Missing parent folders are created.
        content: The value to write. NaN and infinity raise a `ValueError`, so pass a value that
            may hold them through `without_non_finite`.

    Example:
        >>> import pathlib, tempfile
        >>> from metadeconf import tools
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "results.json")
        ...     tools.write_json(path, {"mse": 0.25})
        ...     print(path.read_text(), end="")
        {
          "mse": 0.25
        }
    """
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def format_version(path: Path, latest: int) -> int:
    """Reads the version that a JSON file states for its folder, and refuses one after `latest`."""
    (version,) = _read_fields(path, "format_version")
    if type(version) is not int or version < 1:
        raise _unreadable(path, "its format version is no positive integer")
    require(
        version <= latest,
        f"{path.parent} has format version {version}, and this metadeconf reads up to version "
        f"{latest}; upgrade metadeconf.",
    )
    return version


def read_manifest(path: Path, known_version: int, *fields: str) -> list[Any]:
    """Reads fields of a JSON file that states its folder's `format_version`."""
    format_version(path, known_version)
    return _read_fields(path, *fields)


def _read_fields(path: Path, *fields: str) -> list[Any]:
    """Returns the named fields of a JSON file, or raises a `DamageError`."""
    try:
        manifest = json.loads(path.read_bytes())
        return [manifest[field] for field in fields]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, cause: object) -> DamageError:
    """Returns the error for a stored file that cannot be read."""
    return DamageError(f"Cannot read {path} ({cause}); restore the file, or name another folder.")


def without_non_finite(value: Any) -> Any:
    """Prepares a value for JSON: NaN and infinity become None, and named tuples become dicts.

    Args:
        value: A number, or nested dicts, lists and named tuples. Anything else, such as an array
            or a plain tuple, is left as it is.

    Example:
        >>> from metadeconf import tools
        >>> tools.without_non_finite({"losses": [0.5, float("nan")]})
        {'losses': [0.5, None]}
    """
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: without_non_finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
