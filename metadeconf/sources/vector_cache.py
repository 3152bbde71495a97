"""Caches each example's feature vector by its content, so that none is computed twice."""

import contextlib
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from metadeconf.base.files import cache_folder


class VectorCache:
    """A store of float32 vectors by key, in one SQLite file in the user's cache folder.

    If the file cannot be used, it warns and carries on without caching.
    """

    def __init__(self, name: str) -> None:
        self._path = cache_folder() / f"{name}.sqlite"

    def read(self, keys: Iterable[bytes]) -> dict[bytes, np.ndarray]:
        """Returns the cached vectors by key, and leaves out the keys that have none."""
        found = {}
        with self._errors_as_warnings(), self._opened() as database:
            for key in keys:
                for (vector,) in database.execute(
                    "SELECT vector FROM vectors WHERE key = ?", [key]
                ):
                    found[key] = np.frombuffer(vector, "<f4")
        return found

    def write(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        rows = [(key, vector.astype("<f4").tobytes()) for key, vector in vectors.items()]
        with self._errors_as_warnings(), self._opened() as database:
            database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """Opens the database for one transaction, and creates it if need be."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(mode=0o600)  # It is private, since a vector can reveal its text.
        with contextlib.closing(sqlite3.connect(self._path, timeout=60)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector)")
            yield database

    @contextlib.contextmanager
    def _errors_as_warnings(self) -> Iterator[None]:
        """Turns a file or database error into a warning."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            warnings.warn(
                f"Cannot use the cache {self._path} ({error}), so this work will be repeated; "
                "delete that file, or set METADECONF_CACHE to a writable folder.",
                stacklevel=1,
            )
