"""The command `metadeconf` as a process in a shell."""

import os
import subprocess
import sys

import pytest

from metadeconf import auto


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "fit"
    sensors = auto.example().sensors[["sensor", "voltage", "concentration"]][:400]
    options = {"task": "sensor", "target": "concentration", "method": "mean"}
    auto.fit(sensors, workdir=folder, verbose=False, **options)
    return folder


def test_the_audit_ends_quietly_if_its_reader_has_left(folder):
    reader, writer = os.pipe()
    os.close(reader)
    # With a buffer, the output would fail a second time when Python exits.
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with os.fdopen(writer, "wb") as pipe:
        command = [sys.executable, "-m", "metadeconf", "audit", folder]
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=buffered)
    assert b"BrokenPipeError" not in ended.stderr
    assert ended.returncode == 0
    assert (folder / "report.html").exists()
