"""The ladder of stages for a GPU, on the CPU. No test depends on how long anything takes."""

import importlib
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from helpers import ROOT

from experiments import sinusoid
from experiments.accelerator import command as accelerator
from experiments.accelerator import device_checks
from experiments.accelerator.device_checks import Check
from experiments.harness import machine
from experiments.harness.launch import all_flags
from experiments.speed import interleaving, with_stock_jax
from experiments.speed.workloads import Dense, Workload

TINY = Workload(Dense((), False), (2,), None, 1, 2, 2, inner_steps=1)


@pytest.fixture(autouse=True)
def isolated_environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
        yield


@pytest.fixture
def climb(monkeypatch, tmp_path):
    def run(stages, *flags):
        monkeypatch.setattr(accelerator, "STAGES", stages)
        accelerator.main(["--on_cpu", f"--out={tmp_path}", *flags])

    return run


def test_the_accelerator_command_needs_only_jaxs_packages():
    program = """
import sys
absent = "filelock jinja2 lightgbm matplotlib pandas PIL platformdirs pytest tqdm tensorboardX"
for name in absent.split():
    sys.modules[name] = None
import experiments.accelerator.command
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_only_what_has_failed_runs_again_and_nothing_is_timed_after_a_failure(climb, tmp_path):
    measures = {
        "passes": mock.Mock(return_value=0.5),
        "is too far": mock.Mock(side_effect=[2.0, 0.5]),
        "crashes": mock.Mock(side_effect=[ZeroDivisionError, 0.5]),
    }
    stages = {
        "first": lambda: {name: Check(measure, 1) for name, measure in measures.items()},
        "speed": accelerator.Timing({"tiny": TINY}, ["metadeconf"]),
    }
    with pytest.raises(SystemExit, match=r": is too far \(first\), crashes \(first\)\."):
        climb(stages)
    climb(stages, "--checks_only")
    assert [measure.call_count for measure in measures.values()] == [1, 2, 2]
    assert not (tmp_path / "speed.json").exists()


def test_a_check_whose_package_is_missing_is_skipped_with_a_note(climb, capsys):
    climb({"fit": lambda: {"error": Check(lambda: importlib.import_module("an_absent_one"), 1)}})
    assert "error: skipped, since an_absent_one is not installed" in capsys.readouterr().out


def test_results_from_another_machine_and_unknown_stages_are_refused(climb, tmp_path):
    stages = {"core": lambda: {"passes": Check(float, 1)}}
    climb(stages)
    path = tmp_path / "stages" / "core.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"machine": "an abacus"}))
    with pytest.raises(SystemExit, match="holds results from an abacus"):
        climb(stages)
    with pytest.raises(SystemExit, match="Unknown stage 'cure'"):
        climb(stages, "--stages=cure")


@pytest.mark.slow
def test_a_workload_is_timed_in_rounds_and_only_once(climb, tmp_path):
    stages = {"speed": accelerator.Timing({"tiny": TINY}, ["metadeconf", "lax_convolution"])}
    climb(stages, "--rounds=3")
    times = json.loads((tmp_path / "stages" / "speed.json").read_text())["results"]["tiny"]
    assert list(times) == ["metadeconf"]  # The network has no convolution to replace.
    _, median, _ = sorted(times["metadeconf"])
    climb(stages, "--rounds=3")
    assert json.loads((tmp_path / "speed.json").read_text()) == {"tiny": {"metadeconf": median}}


def test_a_lead_is_over_the_best_peer_in_the_same_round():
    times = {"metadeconf": [1, 2, 4], "higher": [1, 90, 90], "torch.func": [10, 10, 8]}
    assert "lead of metadeconf 5 (2 to 10)" in " ".join(interleaving.table({"a": times}).split())


@pytest.mark.slow
def test_the_device_checks_pass_and_can_fail(climb, monkeypatch):
    monkeypatch.setattr(device_checks, "NETWORKS", {"dense": device_checks.NETWORKS["dense"]})
    monkeypatch.setattr(device_checks, "METHODS", {"anil": device_checks.METHODS["anil"]})
    monkeypatch.setattr(with_stock_jax, "INNER_RATE", 0.1)
    with pytest.raises(SystemExit, match=r": dense network against stock JAX \(core\)\.$"):
        climb({"core": device_checks.core})


@pytest.mark.parametrize(("flag", "preallocates"), [("--tour", "false"), ("--notour", None)])
def test_the_tour_leaves_gpu_memory_for_its_rivals(monkeypatch, flag, preallocates):
    monkeypatch.setattr(machine, "enable_compilation_cache", lambda: None)
    machine.start_jax(all_flags("sinusoid", sinusoid.define_flags).parse([flag], ""))
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == preallocates
