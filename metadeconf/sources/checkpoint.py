"""Finds a pretrained model's files. Only JSON and safetensors are read, so no code of its runs."""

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
# Older sentence encoders name this file after their kind.
LIMITS = [
    f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "xlm-roberta", "camembert")
]


class UnavailableError(InputError):
    """Says that a model is neither on this machine nor to be had from the hub."""


class Checkpoint:
    """Holds the folder of a model, which is downloaded into the hub's cache if need be.

    Attributes:
        revision: The hub's commit, or None for a folder of your own.
        files: All that can decide a model's outputs. No other is read, except for split weights.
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
        """Names the model's architecture, as transformers does."""
        return str(self.settings("config.json").get("model_type"))

    def checksum(self) -> str:
        """Names the content of all files that decide the model's outputs."""
        state = hashlib.sha256()
        for file in dict.fromkeys([*self.files, *self._weight_files()]):
            if (self.folder / file).is_file():
                with (self.folder / file).open("rb") as content:
                    state.update(hashlib.file_digest(content, "sha256").digest())
        return state.hexdigest()

    def path(self, file: str) -> Path:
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

    def is_whole(self, folder: Path) -> bool:
        """Tells whether the hub's cache has each file, or knows that the model lacks it."""
        import huggingface_hub  # Slow to import.

        look = functools.partial(huggingface_hub.try_to_load_from_cache, revision=folder.name)
        return all(look(self.name, file) is not None for file in self.files)

    def _weight_files(self) -> list[str]:
        """Names the files of weights. Split ones are large, so they are downloaded only now."""
        if (self.folder / WEIGHTS).is_file() or not self._fetch(_INDEX):
            return [WEIGHTS]
        index = self.settings(_INDEX)
        places = index.get("weight_map") if isinstance(index, dict) else None
        shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        require(
            shards and all(map(_SHARD.fullmatch, shards)),
            f"{_INDEX} of {self.name} must name safetensors files in its own folder; get it again.",
        )
        for shard in shards:
            self._fetch(shard)
        return shards

    def _fetch(self, file: str) -> bool:
        """Downloads one more file if need be, and tells whether the model has it."""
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
        import huggingface_hub as hub

        options: dict[str, Any] = {"revision": revision, "allow_patterns": list(self.files)}
        kept = None
        with contextlib.suppress(OSError, ValueError):
            folder = Path(hub.snapshot_download(self.name, local_files_only=True, **options))
            kept = folder if self.is_whole(folder) else None
        if kept and _COMMIT.fullmatch(revision or ""):  # A commit never changes.
            return kept
        try:
            offered = hub.list_repo_files(self.name, revision=revision)
            folder = Path(hub.snapshot_download(self.name, **options))
            for file in set(self.files) & set(offered):
                (folder / file).stat()  # Without the network, a download returns what it has.
        except Exception as error:  # The HTTP library, and so its errors, differ by release.
            if kept:
                return kept
            raise self._unavailable(error) from error
        # In this way the hub's cache records what a model lacks, for use without the network.
        with contextlib.suppress(OSError):
            for file in set(self.files) - set(offered):
                mark = folder.parent.parent / ".no_exist" / folder.name / file
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return folder


def require_settings(
    checkpoint: Checkpoint, settings: Mapping[str, Any], usual: Mapping[str, Any], known: Any = None
) -> None:
    """Refuses a setting that is not the `usual` one. With `known`, it refuses all others too."""
    for name, value in settings.items():
        is_other = value != usual[name] if name in usual else known and name not in known and value
        require(
            not is_other,
            f"{checkpoint.name} sets {name}={value!r}, which is not supported; choose another.",
        )
