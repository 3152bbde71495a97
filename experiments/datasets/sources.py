"""The files of a data set, whether they lie loose or in archives, which are read in place."""

import contextlib
import functools
import gzip
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

import metadeconf as md
from metadeconf.base.files import files_under
from metadeconf.tools import cache_folder, cached, digest, require

Arrays = dict[str, np.ndarray]

# What reading a damaged archive can raise.
ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, RuntimeError)
_TARS = (".tar", ".tar.gz", ".tgz")
# Hidden files and folders, such as those that macOS adds to archives.
_LITTER = re.compile(r"(?:^|/)(?:\.[^/]|__MACOSX/)")
# Raise this version when the same files would give other arrays, so that old caches are not read.
_RECIPE = 1


class File(NamedTuple):
    """A file's path within the source, its name for messages, its size, and how to open it."""

    path: str
    name: str
    size: int
    opener: Callable[[], IO[bytes]]

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file, and decompresses it if its name ends in .gz."""
        try:
            with self.opener() as stream:
                packed = self.path.lower().endswith(".gz")
                yield gzip.GzipFile(fileobj=stream) if packed else stream  # type: ignore[misc]
        except ARCHIVE_ERRORS as error:
            raise damaged(self.name, error) from error

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()


def damaged(name: object, cause: object) -> md.InputError:
    """Returns the error to raise for a truncated or damaged file."""
    return md.InputError(f"{name} is truncated or damaged ({cause}). Replace it with a whole copy.")


def warn(text: str) -> None:
    """Prints a warning to standard error."""
    print(f"Warning: {text}", file=sys.stderr)


def warn_unless_published(place: Path, what: str, found: Iterable[int], *published: int) -> None:
    """Warns if a data set's sizes differ from the published ones.

    A partial copy is usable, but it cannot be told from a list that was cut at a line's end.
    """
    found_text, published_text = (
        " / ".join(f"{n:,}" for n in sizes) for sizes in (found, published)
    )
    if found_text != published_text:
        warn(f"{place} has {found_text} {what}, not the published {published_text}; is it whole?")


class Source:
    """The files under a folder and in the archives at its top, or those of one archive."""

    def __init__(self, place: Path, archives: contextlib.ExitStack) -> None:
        self.place, self._archives = place, archives
        self._loose = list(filter(Path.is_file, files_under(place))) if place.is_dir() else [place]

    def cached(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """Returns the arrays from `compute`, which are cached until one of the files changes."""
        stamps = [
            (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for path in self._loose
            for stat in (path.stat(),)
        ]
        return cached(cache_folder() / f"{name}-{digest(_RECIPE, stamps)}.npz", compute)

    def find(self, pattern: str) -> dict[tuple[str, ...], File]:
        """The files whose paths end in `pattern`, in any letter case, by the pattern's groups.

        A file may be there twice, as when an archive lies beside what was unpacked from it.
        """
        ending = re.compile(f"(?:^|/){pattern}$", re.IGNORECASE)
        found: dict[tuple[str, ...], File] = {}
        for file in self._files:
            if match := ending.search(file.path):
                first = found.setdefault(match.groups(""), file)
                if first.size != file.size:
                    raise md.InputError(f"{first.name} and {file.name} differ; remove one of them.")
        return found

    def optional(self, pattern: str) -> File | None:
        """Returns the first file whose path ends in the regular expression, or None."""
        return next(iter(self.find(pattern).values()), None)

    def required(self, name: str) -> File:
        """Returns the file of this name, or raises `InputError`."""
        file = self.optional(re.escape(name))
        if file is None:
            raise md.InputError(f"{self.place} has no {name}.")
        return file

    @functools.cached_property
    def _files(self) -> list[File]:
        """All files, loose or in archives, apart from hidden ones."""
        root = self.place if self.place.is_dir() else self.place.parent
        files = []
        for path in self._loose:
            if path.parent == root and path.name.lower().endswith((".zip", *_TARS)):
                files += self._members(path)
            else:
                opener: Callable = functools.partial(path.open, "rb")
                inside = path.relative_to(root).as_posix()
                files.append(File(inside, str(path), path.stat().st_size, opener))
        return [file for file in files if not _LITTER.search(file.path)]

    def _members(self, path: Path) -> list[File]:
        """Lists the files in a tar or zip archive, which stays open for reading them."""
        entries: list[tuple[str, int, Callable]]
        try:
            if path.name.lower().endswith(_TARS):
                tar = self._archives.enter_context(tarfile.open(path))  # noqa: SIM115
                entries = [
                    (entry.name, entry.size, functools.partial(tar.extractfile, entry))
                    for entry in tar
                    if entry.isfile()
                ]
                _require_end_mark(tar)
            else:
                archive = self._archives.enter_context(zipfile.ZipFile(path))
                entries = [
                    (entry.filename, entry.file_size, functools.partial(archive.open, entry))
                    for entry in archive.infolist()
                ]
        except ARCHIVE_ERRORS as error:
            raise damaged(path, str(error).splitlines()[0]) from error
        return [
            File(name.replace("\\", "/"), f"{name} in {path}", size, opener)
            for name, size, opener in entries
        ]


@contextlib.contextmanager
def reading(place: Path, layout: str) -> Iterator[Source]:
    """Yields the source at `place`, and adds the expected `layout` to any `InputError`."""
    try:
        require(place.exists(), f"{place} does not exist; point --data_dir at the data.")
        with contextlib.ExitStack() as archives:
            yield Source(place, archives)
    except md.InputError as error:
        raise md.InputError(f"{error}\nExpected: {layout}") from error


def _require_end_mark(tar: tarfile.TarFile) -> None:
    """Refuses a tar file that was cut between two members, which `tarfile` takes for its end."""
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it has no end mark")
