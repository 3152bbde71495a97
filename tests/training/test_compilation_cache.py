"""The cache of compiled programs on disk."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax
from metadeconf.training.compilation_cache import enable_compilation_cache
enable_compilation_cache()
assert jax.jit(lambda x: x + 1)(1) == 2
"""


@pytest.mark.slow
def test_an_entry_that_was_cut_short_is_replaced_without_a_warning(tmp_path):
    def run():
        command = [sys.executable, "-W", "error::UserWarning", "-c", PROGRAM]
        subprocess.run(command, env=os.environ | {"METADECONF_CACHE": str(tmp_path)}, check=True)

    run()
    entries = list((tmp_path / "compiled").glob("*-cache"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:20])
    run()
    assert all(entry.stat().st_size > 20 for entry in entries)
