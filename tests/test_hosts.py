"""Two real processes over loopback, through the sinusoid experiment."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import ROOT

from experiments import sinusoid

pytestmark = pytest.mark.slow
# Five tasks divide evenly among neither two devices nor three.
SHORT = "--family=amplitude --inner_steps=2 --steps=120 --validate_every=10 --task_batch=5"
SHORT += " --validation_tasks=21 --test_tasks=21 --outer_optimizer=sgd --activation=silu"


@contextlib.contextmanager
def two_hosts(workdir):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        together = f"--coordinator=127.0.0.1:{probe.getsockname()[1]} --hosts=2 {SHORT}".split()
    command = [sys.executable, "-m", "experiments.sinusoid", *together, f"--workdir={workdir}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    hosts = [
        subprocess.Popen([*command, f"--host={host}"], cwd=ROOT, env=environment) for host in (0, 1)
    ]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def finish_on_two_hosts(workdir):
    with two_hosts(workdir) as hosts:
        assert [host.wait(timeout=400) for host in hosts] == [0, 0]


def outcome(workdir):
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["110", "120"]
    assert len(list((workdir / "tensorboard").iterdir())) == 1
    with ocp.StandardCheckpointer() as reader:
        arrays = reader.restore(workdir / "checkpoints" / "120" / "arrays")
    results = json.loads((workdir / "results.json").read_text())
    scores = [results["test"]["mean"], *(record["validation"] for record in results["history"])]
    return np.concatenate([scores, *(np.ravel(arrays[name]) for name in sorted(arrays))])


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    sinusoid.main([*SHORT.split(), f"--workdir={workdir}"])
    return outcome(workdir)


def test_a_run_survives_a_killed_host_and_other_layouts(on_one_device, tmp_path, capfd):
    for victim, checkpoint in ((1, "30"), (0, "70")):
        with two_hosts(tmp_path) as hosts:
            while not (tmp_path / "checkpoints" / checkpoint).exists():
                assert [host.poll() for host in hosts] == [None, None]
                time.sleep(0.002)
            hosts[victim].kill()
            time.sleep(1)  # The other host must not write a checkpoint of its own.
    assert "Resuming from step" in capfd.readouterr().out
    sinusoid.main([*SHORT.split(), f"--workdir={tmp_path}", "--devices=3"])
    assert "Resuming from step" in capfd.readouterr().out
    np.testing.assert_allclose(outcome(tmp_path), on_one_device, atol=1e-4)


def test_two_hosts_end_like_one(on_one_device, tmp_path):
    finish_on_two_hosts(tmp_path)
    np.testing.assert_allclose(outcome(tmp_path), on_one_device, atol=1e-4)
    assert (tmp_path / "model" / "state.json").exists()
