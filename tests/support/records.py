"""Writes the files that hold other libraries' outputs, so that no test needs those libraries."""

import json
from importlib import metadata

import numpy as np


def versions(*packages):
    return ", ".join(f"{name} {metadata.version(name)}" for name in (*packages, "numpy"))


def write_json(path, entries, *packages):
    """Writes one entry on each line, after the versions of the `packages` that computed them."""
    entries = {"versions": versions(*packages)} | entries
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_arrays(path, arrays, *packages):
    """Writes an npz file, with the versions of the `packages` that computed the arrays."""
    np.savez_compressed(path, allow_pickle=False, versions=versions(*packages), **arrays)


def read_array(path, name):
    with np.load(path) as arrays:
        return arrays[name]
