"""Stores plain values and arrays in a folder, with a checksum. Reading it runs no code."""

import hashlib
import io
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from metadeconf.base.errors import DamageError
from metadeconf.base.files import read_manifest, replacing, write_json

# The version of the stored layout, which the manifest records.
FORMAT_VERSION = 3
MANIFEST, _ARRAYS = "model.json", "weights.npz"
# In the JSON, an array is replaced by a dict with this key and the array's index.
_ARRAY = "array in weights.npz"


def write_archive(folder: Path, content: dict[str, Any]) -> None:
    """Writes `content` to a folder, as JSON with its arrays in an npz file.

    The folder's old content is replaced only once the new one is complete on the disk.
    """
    arrays: list[np.ndarray] = []

    def set_aside(array: np.ndarray) -> dict[str, int]:
        arrays.append(np.asarray(array))
        return {_ARRAY: len(arrays) - 1}

    plain = json.loads(json.dumps(content, default=set_aside))
    with replacing(folder) as draft:
        draft.mkdir()
        np.savez(draft / _ARRAYS, *arrays, allow_pickle=False)
        digest = checksum(plain, (draft / _ARRAYS).read_bytes())
        manifest = {"format_version": FORMAT_VERSION, "sha256": digest, "content": plain}
        write_json(draft / MANIFEST, manifest)
        shutil.rmtree(folder.resolve(), ignore_errors=True)


def read_archive(folder: Path) -> dict[str, Any]:
    """Returns what `write_archive` stored, or raises a `DamageError` if the checksum differs."""
    digest, plain = read_manifest(folder / MANIFEST, FORMAT_VERSION, "sha256", "content")
    packed = (folder / _ARRAYS).read_bytes() if (folder / _ARRAYS).is_file() else b""
    if digest != checksum(plain, packed):
        raise DamageError(f"{folder} is damaged, since it no longer matches its checksum.")
    with np.load(io.BytesIO(packed), allow_pickle=False) as arrays:

        def put_back(entry: dict[str, Any]) -> Any:
            return arrays[f"arr_{entry[_ARRAY]}"] if _ARRAY in entry else entry

        return json.loads(json.dumps(plain), object_hook=put_back)


def checksum(plain: Any, packed: bytes = b"") -> str:
    """Returns the SHA-256 digest of JSON-compatible values, followed by the arrays' bytes."""
    return hashlib.sha256(json.dumps(plain).encode() + packed).hexdigest()
