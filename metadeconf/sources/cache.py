"""Caches arrays that are slow to compute, in `.npz` files."""

import hashlib
import os
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from metadeconf.base.files import cache_folder, local_path, replacing

Arrays = dict[str, np.ndarray]
# A folder, True for the user's cache folder, or False for none.
CachePlace = bool | str | os.PathLike[str]


def digest(*sources: Any) -> str:
    """Returns a short hash of the content of arrays, bytes and settings, for use as a cache key.

    Args:
        sources: Arrays, bytes, or values whose `repr` identifies them. Pass each array as an
            argument of its own, since the `repr` of a list abbreviates the large arrays in it.

    Returns:
        A string of 16 hexadecimal digits.

    Example:
        >>> from metadeconf import tools
        >>> tools.digest("omniglot", 28) == tools.digest("omniglot", 84)
        False
        >>> tools.digest(b"abc")
        'ba7816bf8f01cfea'
    """
    state = hashlib.sha256()
    for source in sources:
        if hasattr(source, "shape"):
            array = np.ascontiguousarray(source)
            state.update(repr((array.shape, array.dtype)).encode())
            state.update(array.data)
        else:
            state.update(source if isinstance(source, bytes) else repr(source).encode())
    return state.hexdigest()[:16]


def cached_in(place: CachePlace, name: str, compute: Callable[[], Arrays]) -> Arrays:
    """Returns `compute()`, cached as `name` in the folder that `place` selects, if any."""
    if place is False:
        return compute()
    folder = cache_folder() if place is True else local_path(place)
    return cached(folder / f"{name}.npz", compute)


def cached(path: Path, compute: Callable[[], Arrays]) -> Arrays:
    """Reads arrays from a file, or computes and writes them if the file is missing or damaged.

    If the file cannot be written, it warns and still returns the arrays.

    Args:
        path: The file, which ends in `.npz`. Put a `digest` of the inputs in its name, so that
            other inputs get another file.
        compute: A function without arguments that returns a dict of NumPy arrays.

    Returns:
        The dict of arrays.

    Example:
        >>> import pathlib, tempfile
        >>> import numpy as np
        >>> from metadeconf import tools
        >>> def squares():
        ...     print("computing")
        ...     return {"y": np.arange(4) ** 2}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for _ in range(2):
        ...         print(tools.cached(pathlib.Path(folder, "squares.npz"), squares)["y"])
        computing
        [0 1 4 9]
        [0 1 4 9]
    """
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return dict(stored)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        arrays = compute()
    try:
        with replacing(path) as draft:
            np.savez(draft, allow_pickle=False, **arrays)
    except OSError as error:
        warnings.warn(
            f"Cannot write the cache {path} ({error.strerror}), so this work will be repeated; "
            "set METADECONF_CACHE to a writable folder.",
            stacklevel=2,
        )
    return arrays
