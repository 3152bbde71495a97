"""The benchmark's plumbing. No test depends on how long anything takes."""

import json

import pytest

from experiments import speed
from experiments.timing import with_metadeconf
from experiments.timing.workloads import Convolutional, Dense, Workload


def test_a_missing_peer_is_skipped_with_a_note(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(speed.CONTENDERS, "higher", ("a_package_that_is_absent",))
    out = tmp_path / "speed.json"
    speed.main(["--workloads=sinusoid", "--rounds=1", "--repeats=1", f"--out={out}"])
    results = json.loads(out.read_text())
    assert {name: list(times) for name, times in results.items()} == {"sinusoid": ["metadeconf"]}
    assert "Skipping higher" in capsys.readouterr().out


@pytest.mark.parametrize(
    "workload",
    [
        Workload(Dense((8, 8), True), (5,), None, 2, 6, 4),
        Workload(Convolutional(4, "pool"), (32, 32, 3), 3, 2, 6, 3),
    ],
)
def test_higher_takes_the_same_steps(workload):
    pytest.importorskip("higher", reason='needs pip install ".[peers]"')
    from experiments.timing import with_higher

    weights = with_metadeconf.initial_weights(workload)
    ours, theirs = (module.prepare(workload, weights) for module in (with_metadeconf, with_higher))
    assert [ours(), ours()] == pytest.approx([theirs(), theirs()], rel=1e-3)
