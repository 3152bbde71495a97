"""Helpers for programs that are built on the library: errors, files, caches and text tables.

Importing this module does not import JAX.
"""

from metadeconf.base.errors import disk_errors, require, require_choice, short_errors
from metadeconf.base.files import cache_folder, replacing, without_non_finite, write_json
from metadeconf.base.machine import cores
from metadeconf.base.phrases import aligned
from metadeconf.sources.cache import cached, digest

__all__ = [
    "aligned",
    "cache_folder",
    "cached",
    "cores",
    "digest",
    "disk_errors",
    "replacing",
    "require",
    "require_choice",
    "short_errors",
    "without_non_finite",
    "write_json",
]
