"""Whole runs, through the sinusoid experiment."""

import json
import os
import struct
import subprocess
import sys
import time

import filelock
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import ROOT
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import metadeconf as md
from experiments import sinusoid
from metadeconf.training.workdir import Workdir

SHORT = [
    "--flagfile=experiments/flagfiles/sinusoid.cfg",
    "--family=amplitude",
    "--inner_steps=2",
    "--steps=410",
    "--validate_every=50",
    "--validation_tasks=20",
    "--test_tasks=20",
]


def start(workdir):
    """From another folder, as a user of the installed package would."""
    return subprocess.Popen(
        [sys.executable, "-m", "experiments.sinusoid", *SHORT, f"--workdir={workdir}"],
        cwd=workdir.parent,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(workdir):
    with start(workdir) as process:
        output = process.communicate(timeout=500)[0]
    assert process.returncode == 0, output
    return output


def results_of(workdir):
    return json.loads((workdir / "results.json").read_text())


def logged(workdir, tag):
    (path,) = (workdir / "tensorboard").iterdir()
    content, points = path.read_bytes(), []
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        points += [
            (event.step, item.simple_value) for item in event.summary.value if item.tag == tag
        ]
    return points


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "unbroken"
    return workdir, finish(workdir)


@pytest.mark.slow
def test_a_run_learns_and_leaves_its_results(unbroken):
    workdir, output = unbroken
    results = results_of(workdir)
    assert "at site code, our variant" in output
    assert results["metric"] == "mse"
    assert results["test"]["tasks"] == 20
    assert (
        results["test"]["mean"] + results["test"]["ci95"]
        < results["audit"]["test"]["constant"]["mean"]
    )
    assert results["train_after"] < results["train_before"]
    assert results["seconds_per_step"] > 0
    assert (results["flags"]["steps"], results["flags"]["shots"]) == (410, 10)
    curve = [(record["step"], record["validation"]) for record in results["history"]]
    assert [step for step, _ in curve] == [*range(50, 410, 50), 410]
    np.testing.assert_allclose(logged(workdir, "validation"), curve, rtol=1e-6)
    assert json.loads((workdir / "run.json").read_text())["format_version"] == 3
    for name in ("learning_curves", "audit", "fits"):
        with Image.open(workdir / "plots" / f"{name}.png") as plot:
            assert np.asarray(plot).std() > 0


@pytest.mark.slow
def test_a_killed_run_ends_bit_for_bit_like_an_unbroken_one(unbroken):
    workdir = unbroken[0].with_name("killed")
    with start(workdir) as process:
        # Orbax writes a checkpoint under a longer name, so this kills in the middle of one.
        while process.poll() is None and not list(workdir.glob("checkpoints/150*")):
            time.sleep(0.002)
        process.kill()
    assert not (workdir / "results.json").exists()
    assert "Resuming from step" in finish(workdir)

    def outcome(workdir):
        with ocp.StandardCheckpointer() as reader:
            arrays = reader.restore(workdir / "checkpoints" / "410" / "arrays")
        return arrays, results_of(workdir) | {"seconds_per_step": 0}, logged(workdir, "loss")

    np.testing.assert_equal(outcome(workdir), outcome(unbroken[0]))


@pytest.mark.slow
def test_other_settings_never_overwrite_a_run(unbroken):
    before = contents(unbroken[0])
    with pytest.raises(SystemExit, match="seed was 0 and is now 1"):
        sinusoid.main([*SHORT, f"--workdir={unbroken[0]}", "--seed=1"])
    assert contents(unbroken[0]) == before


def test_a_folder_that_is_not_free_is_refused(tmp_path):
    workdir = Workdir(tmp_path, {"steps": 1})
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(md.InputError, match="Another run"):
        workdir.claimed("data").__enter__()
    with workdir.claimed("data"):
        (tmp_path / "results.json").touch()
    with pytest.raises(md.InputError, match="other data"):
        workdir.claimed("other").__enter__()
    workdir.manifest.write_text('{"format_version": 7}')
    with pytest.raises(md.InputError, match="format version 7"):
        Workdir(tmp_path, {})
    workdir.manifest.unlink()
    with pytest.raises(md.InputError, match=r"holds results\.json but no run\.json"):
        Workdir(tmp_path, {})
