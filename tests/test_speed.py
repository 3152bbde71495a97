"""The benchmark's plumbing. No test depends on how long anything takes."""

import json

import pytest

from experiments import speed


@pytest.mark.slow
def test_a_missing_peer_is_skipped_with_a_note(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(speed.CONTENDERS, "higher", ("a_package_that_is_absent",))
    out = tmp_path / "speed.json"
    speed.main(
        ["--workloads=sinusoid", "--backbones=anil", "--rounds=1", "--repeats=1", f"--out={out}"]
    )
    results = json.loads(out.read_text())
    assert {name: list(times) for name, times in results.items()} == {
        "sinusoid": ["metadeconf", "anil"]
    }
    assert "Skipping higher" in capsys.readouterr().out


def test_a_backbone_that_does_not_fit_the_workload_is_refused_before_any_timing():
    with pytest.raises(SystemExit, match="regression has no classes"):
        speed.main(["--workloads=omniglot,sinusoid", "--backbones=protonet"])
