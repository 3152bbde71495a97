"""Keeps compiled programs on disk, so that a command's next run need not compile them again."""

import glob
import os
import sys
from pathlib import Path
from typing import Any

import jax

from metadeconf.base.errors import InputError
from metadeconf.base.files import cache_folder

# The most disk space for compiled programs: 1 GiB, a round limit.
_CACHE_BYTES = 2**30


def enable_compilation_cache() -> None:
    """Turns on JAX's on-disk cache of compiled programs.

    The setting holds for the whole process, so only commands call this.
    """
    try:
        (folder := cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError, InputError):  # The programs are then compiled each time.
        return
    if jax.config.values["jax_compilation_cache_dir"] is None and os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        _replace_damaged_programs(folder)


def _replace_damaged_programs(folder: Path) -> None:
    """Patches JAX to delete a cache entry that it cannot read, so that the entry is written anew.

    JAX never overwrites an entry, so one that a killed process cut short would warn for ever. There
    is no public hook for this. If the private one is missing, the warning merely stays.
    """
    cache = sys.modules.get("jax._src.compilation_cache")
    if (read := getattr(cache, "get_executable_and_time", None)) is None:
        return

    def read_or_forget(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(key, *arguments, **options)
        except Exception:  # Each step of unpacking an entry has its own kind of error.
            for path in folder.glob(f"{glob.escape(key)}-*"):
                path.unlink(missing_ok=True)
            return None, None

    vars(cache)["get_executable_and_time"] = read_or_forget
