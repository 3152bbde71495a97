"""A run's folder. It belongs to one set of settings, and to one run at a time."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from metadeconf.base.errors import InputError, require
from metadeconf.base.files import MODEL, RESULTS, RUN, format_version, read_manifest, write_json
from metadeconf.training.hosts import is_first_host

# Format 3 leaves a frozen base out of its checkpoints. There was no format 2 of this file.
FORMAT_VERSION = 3


class Workdir:
    """The work directory of a run: its paths, its manifest and its lock.

    Building one checks that `path` is free or holds a run with these `settings`. Nothing is written
    until it is `claimed`.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path = path.absolute()
        self.settings = dict(settings)
        self.manifest = self.path / RUN
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.model = self.path / MODEL
        self.plots = self.path / "plots"
        self.results = self.path / RESULTS
        self._check()

    @contextlib.contextmanager
    def claimed(self, data_digest: str) -> Iterator[None]:
        """Locks the folder, and records the settings and data that it belongs to."""
        if not is_first_host():
            self._check(data_digest)
            yield
            return
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another run is using {self.path}; wait for it, or choose another --workdir."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path} ({error.strerror}); mend that and run the same "
                "command again to resume, or choose another --workdir."
            ) from error
        try:
            self._check(data_digest)
            self.record(data_digest)
            yield
        finally:
            lock.release()

    @property
    def data_digest(self) -> str | None:
        """Returns the digest that the folder has recorded, if a run has begun in it."""
        if not self.manifest.exists():
            return None
        return str(*read_manifest(self.manifest, FORMAT_VERSION, "data_digest"))

    @property
    def version(self) -> int:
        """Returns the format in which the run began, which decides the layout of its state."""
        is_begun = self.manifest.exists()
        return format_version(self.manifest, FORMAT_VERSION) if is_begun else FORMAT_VERSION

    @property
    def is_earlier(self) -> bool:
        """Tells whether the run began in an earlier format."""
        return self.version < FORMAT_VERSION

    def record(self, data_digest: str) -> None:
        """Writes the manifest, with the settings and the digest of the data."""
        manifest = {"settings": self.settings, "data_digest": data_digest}
        write_json(self.manifest, {"format_version": self.version, **manifest})

    def _check(self, data_digest: str | None = None) -> None:
        """Refuses a folder with other settings, other data, or a run's files but no manifest."""
        if not self.manifest.exists():
            for path in (self.checkpoints, self.tensorboard, self.model, self.plots, self.results):
                require(
                    not path.exists(),
                    f"{self.path} holds {path.name} but no {self.manifest.name}, so it is not a "
                    "run that can be resumed; choose another --workdir.",
                )
            return
        stored, stored_digest = read_manifest(
            self.manifest, FORMAT_VERSION, "settings", "data_digest"
        )
        changes = [
            f"{name} was {stored.get(name)!r} and is now {value!r}"
            for name, value in self.settings.items()
            if stored.get(name) != value
        ]
        if stored.get("experiment") != self.settings.get("experiment"):
            changes = [f"it is a run of {stored.get('experiment')}"]
        require(
            not changes,
            f"{self.path} holds a run with other settings: {'; '.join(changes)}. Repeat its "
            "settings to resume it, or choose another --workdir.",
        )
        require(
            data_digest in (None, stored_digest),
            f"{self.path} holds a run on other data. Point to the same data to resume it, or "
            "choose another --workdir.",
        )
