"""Finds, downloads and reads a pretrained model's files.

Only JSON and safetensors are read, so no code from the model ever runs.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from metadeconf.base.errors import InputError, require

WEIGHTS, _COMMIT = "model.safetensors", re.compile("[0-9a-f]{40}")
# A large model's weights are split over several files, which an index lists.
_INDEX, _SHARD = f"{WEIGHTS}.index.json", re.compile(r"[\w.-]+\.safetensors")
# The file with a sentence encoder's token limit. Older ones name it after their architecture.
LIMITS = [
    f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "xlm-roberta", "camembert")
]


class UnavailableError(InputError):
    """Raised when a model is neither on this machine nor available from the hub."""


class Checkpoint:
    """A pretrained model's folder, which is downloaded into the hub's cache if need be.

    Attributes:
        revision: The hub's commit, or None for a local folder.
        files: The files that can affect a model's outputs. No others are read, except for sharded
            weights and their index.
    """

    files: tuple[str, ...] = (
        *(WEIGHTS, "config.json", "preprocessor_config.json", "modules.json", *LIMITS),
        *("tokenizer.json", "tokenizer_config.json", "config_sentence_transformers.json"),
        *("1_Pooling/config.json", "2_Normalize/config.json"),
    )

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, path = str(name), Path(name).expanduser()
        is_folder = path.is_dir()
        if not is_folder and (path.is_absolute() or self.name.startswith(".")):
            raise UnavailableError(f"{name} is no folder; check the path.")
        require(not (is_folder and revision), f"{name} is a folder, which has no revisions.")
        self.folder = path if is_folder else self._downloaded(revision)
        self.revision = None if is_folder else self.folder.name

    @property
    def kind(self) -> str:
        """The model's architecture, as `model_type` in its config names it."""
        return str(self.settings("config.json").get("model_type"))

    def checksum(self) -> str:
        """Returns a SHA-256 hash of all the files that affect the model's outputs."""
        state = hashlib.sha256()
        for file in dict.fromkeys([*self.files, *self._weight_files()]):
            if (self.folder / file).is_file():
                with (self.folder / file).open("rb") as content:
                    state.update(hashlib.file_digest(content, "sha256").digest())
        return state.hexdigest()

    def path(self, file: str) -> Path:
        """Returns the path of one of the model's files, which must exist."""
        path = self.folder / file
        require(path.is_file(), f"{self.name} has no {file}; choose a model that has one.")
        return path

    def settings(self, file: str, default: Any = None) -> Any:
        """Reads a JSON file. With a `default`, the file may be absent."""
        if default is not None and not (file in self.files and (self.folder / file).exists()):
            return default
        content = self.path(file).read_bytes()
        try:
            return json.loads(content)
        except ValueError as error:
            raise InputError(f"{file} of {self.name} is damaged; get it again.") from error

    def arrays(self) -> dict[str, np.ndarray]:
        """Reads the weights as float32, by the names that PyTorch gives them."""
        import safetensors.numpy  # The core runs with JAX's own packages alone.

        arrays: dict[str, np.ndarray] = {}
        for file in self._weight_files():
            try:
                stored = safetensors.numpy.load_file(self.path(file))
            except safetensors.SafetensorError as error:
                raise InputError(f"{file} of {self.name} is damaged; get it again.") from error
            arrays |= {name: np.asarray(array, np.float32) for name, array in stored.items()}
        return arrays

    def is_fully_cached(self, folder: Path) -> bool:
        """Returns whether the hub's cache has each file, or records that the model lacks it."""
        import huggingface_hub  # Slow to import.

        look_up = functools.partial(huggingface_hub.try_to_load_from_cache, revision=folder.name)
        return all(look_up(self.name, file) is not None for file in self.files)

    def _weight_files(self) -> list[str]:
        """Lists the weight files. Shards are large, so they are first downloaded here."""
        if (self.folder / WEIGHTS).is_file() or not self._fetch(_INDEX):
            return [WEIGHTS]
        index = self.settings(_INDEX)
        weight_map = index.get("weight_map") if isinstance(index, dict) else None
        shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
        require(
            shards and all(map(_SHARD.fullmatch, shards)),
            f"{_INDEX} of {self.name} must name safetensors files in its own folder; get it again.",
        )
        for shard in shards:
            self._fetch(shard)
        return shards

    def _fetch(self, file: str) -> bool:
        """Downloads one more file if need be, and returns whether the model has it."""
        if self.revision and not (self.folder / file).is_file():
            import huggingface_hub as hub

            try:
                if file in hub.list_repo_files(self.name, revision=self.revision):
                    hub.hf_hub_download(self.name, file, revision=self.revision)
            except Exception as error:
                raise self._unavailable(error) from error
        return (self.folder / file).is_file()

    def _unavailable(self, error: Exception) -> UnavailableError:
        return UnavailableError(
            f"{self.name} is no folder, and could not be fetched whole from the Hugging Face "
            f"hub ({type(error).__name__}); check the name and the network."
        )

    def _downloaded(self, revision: str | None) -> Path:
        """Returns the model's snapshot folder in the hub's cache, after downloading if need be.

        If the hub cannot be reached, a complete cached snapshot is used.
        """
        import huggingface_hub as hub

        options: dict[str, Any] = {"revision": revision, "allow_patterns": list(self.files)}
        cached_folder = None
        with contextlib.suppress(OSError, ValueError):
            folder = Path(hub.snapshot_download(self.name, local_files_only=True, **options))
            cached_folder = folder if self.is_fully_cached(folder) else None
        if cached_folder and _COMMIT.fullmatch(revision or ""):  # A commit never changes.
            return cached_folder
        try:
            offered = hub.list_repo_files(self.name, revision=revision)
            folder = Path(hub.snapshot_download(self.name, **options))
            for file in set(self.files) & set(offered):
                (folder / file).stat()  # Offline, a download may return a partial snapshot.
        except Exception as error:  # The HTTP library, and so its errors, differ by release.
            if cached_folder:
                return cached_folder
            raise self._unavailable(error) from error
        # These are the hub cache's markers of absent files, which `is_fully_cached` needs offline.
        with contextlib.suppress(OSError):
            for file in set(self.files) - set(offered):
                marker = folder.parent.parent / ".no_exist" / folder.name / file
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        return folder


def require_settings(
    checkpoint: Checkpoint, settings: Mapping[str, Any], usual: Mapping[str, Any], known: Any = None
) -> None:
    """Refuses a checkpoint whose `settings` ask for something that is not implemented.

    A setting that is named in `usual` must have the value given there. If `known` is given, any
    other setting must be listed in it, or else be empty or false.
    """
    for name, value in settings.items():
        is_unsupported = (
            value != usual[name] if name in usual else known and name not in known and value
        )
        require(
            not is_unsupported,
            f"{checkpoint.name} sets {name}={value!r}, which is not supported; choose another.",
        )
