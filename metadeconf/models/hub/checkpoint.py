"""Finds a pretrained model's files. Only JSON and safetensors are read, so no code of its runs."""

import contextlib
import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from metadeconf.base.errors import InputError, require

_WEIGHTS, _COMMIT = "model.safetensors", re.compile("[0-9a-f]{40}")
_FILES = [_WEIGHTS, "config.json", "preprocessor_config.json", "tokenizer.json", "modules.json"]
_FILES += ["sentence_bert_config.json", "1_Pooling/config.json"]


class UnavailableError(InputError):
    """Says that a model is neither on this machine nor to be had from the hub."""


class Checkpoint:
    """Holds the folder of a model, which is downloaded into the hub's cache if need be.

    Attributes:
        revision: The hub's commit, or None for a folder of your own.
    """

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, path = str(name), Path(name).expanduser()
        is_folder = path.is_dir()
        if not is_folder and (path.is_absolute() or self.name.startswith(".")):
            raise UnavailableError(f"{name} is no folder; check the path.")
        require(not (is_folder and revision), f"{name} is a folder, which has no revisions.")
        self.folder = path if is_folder else _downloaded(self.name, revision)
        self.revision = None if is_folder else self.folder.name

    def checksum(self) -> str:
        """Names the content of all files that decide the model's outputs."""
        state = hashlib.sha256()
        for file in _FILES:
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
        if default is not None and not (self.folder / file).exists():
            return default
        content = self.path(file).read_bytes()
        try:
            return json.loads(content)
        except ValueError as error:
            raise InputError(f"{file} of {self.name} is damaged; get it again.") from error

    def arrays(self) -> dict[str, np.ndarray]:
        """Reads the weights as float32, by the names that PyTorch gives them."""
        import safetensors.numpy  # The core runs with JAX's own packages alone.

        try:
            arrays = safetensors.numpy.load_file(self.path(_WEIGHTS))
        except safetensors.SafetensorError as error:
            raise InputError(f"{_WEIGHTS} of {self.name} is damaged; get it again.") from error
        return {name: np.asarray(array, np.float32) for name, array in arrays.items()}


def _downloaded(name: str, revision: str | None) -> Path:
    import huggingface_hub  # Slow to import.

    fetch = functools.partial(
        huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=_FILES
    )
    if _COMMIT.fullmatch(revision or ""):  # A commit never changes, so the hub need not be asked.
        with contextlib.suppress(OSError, ValueError):
            if ((kept := Path(fetch(local_files_only=True))) / _WEIGHTS).exists():
                return kept
    try:
        folder = fetch()
    except (OSError, ValueError) as error:
        raise UnavailableError(
            f"{name} is no folder, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}); check the name and the network."
        ) from error
    return Path(folder)
