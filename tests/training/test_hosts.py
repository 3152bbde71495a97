"""Two real processes over loopback, through the sinusoid experiment."""

import contextlib
import json
import os
import shutil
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
SHORT = "--family=amplitude --inner_steps=2 --steps=60 --validate_every=10 --task_batch=5"
SHORT += " --validation_tasks=21 --test_tasks=21 --outer_optimizer=sgd --activation=silu"
# Gloo gives hosts 30 s to connect. One that reads data that another has cached can lag by more.
LATE = """
import sys, time
import jax
from experiments import sinusoid
from metadeconf.training import loop

def late_stepper(*arguments, on_time=loop.CompiledStepper):
    time.sleep(36 * jax.process_index())
    return on_time(*arguments)

loop.CompiledStepper = late_stepper
sinusoid.main(sys.argv[1:])
"""


@contextlib.contextmanager
def two_hosts(workdir, devices=1, second_is_late=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        together = f"--coordinator=127.0.0.1:{probe.getsockname()[1]} --hosts=2 {SHORT}".split()
    together += [f"--workdir={workdir}", f"--devices={devices}"]
    # Both hosts run the same program, as real ones do.
    program = ["-c", LATE] if second_is_late else ["-m", "experiments.sinusoid"]
    commands = [[sys.executable, *program, *together, f"--host={host}"] for host in range(2)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    hosts = [subprocess.Popen(command, cwd=ROOT, env=environment) for command in commands]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def outcome(workdir):
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["50", "60"]
    assert len(list((workdir / "tensorboard").iterdir())) == 1
    with ocp.StandardCheckpointer() as reader:
        arrays = reader.restore(workdir / "checkpoints" / "60" / "arrays")
    results = json.loads((workdir / "results.json").read_text())
    scores = [results["test"]["mean"], *(record["validation"] for record in results["history"])]
    return np.concatenate([scores, *(np.ravel(arrays[name]) for name in sorted(arrays))])


def test_after_a_host_is_killed_any_layout_ends_like_one_process(tmp_path, capfd):
    alone, on_hosts, on_devices = (tmp_path / name for name in ("alone", "hosts", "devices"))
    with two_hosts(on_hosts) as hosts:
        while not (on_hosts / "checkpoints" / "20").exists():
            assert [host.poll() for host in hosts] == [None, None]
            time.sleep(0.002)
        hosts[1].kill()
        time.sleep(1)  # The other host must not spoil the checkpoints meanwhile.
    shutil.copytree(on_hosts, on_devices)

    with two_hosts(on_hosts, devices=2, second_is_late=True) as hosts:
        assert [host.wait(timeout=400) for host in hosts] == [0, 0]
    assert "Resuming from step" in capfd.readouterr().err
    sinusoid.main([*SHORT.split(), f"--workdir={on_devices}", "--devices=3"])
    assert "Resuming from step" in capfd.readouterr().err

    sinusoid.main([*SHORT.split(), f"--workdir={alone}"])
    for workdir in (on_hosts, on_devices):
        np.testing.assert_allclose(outcome(workdir), outcome(alone), atol=1e-4)
        assert (workdir / "model" / "state.json").exists()
