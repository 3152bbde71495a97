"""The benchmarks' plumbing. No test depends on how long anything takes."""

import json

import jax
import pytest

import metadeconf as md
from experiments.speed import command as speed
from experiments.speed import contenders, with_metadeconf, with_stock_jax
from experiments.speed.gpt2_adapters import Gpt2Adapters
from experiments.speed.workloads import WORKLOADS, Convolutional, Dense, Workload


@pytest.mark.slow
def test_a_missing_peer_is_skipped_with_a_note(tmp_path, monkeypatch, capsys):
    absent = contenders.Contender("higher", needs=("a_package_that_is_absent",))
    monkeypatch.setitem(speed.CONTENDERS, "higher", absent)
    out = tmp_path / "speed.json"
    names = "--contenders=metadeconf,higher,stock_jax"
    speed.main(["--workloads=sinusoid", names, "--rounds=1", "--seconds=0", f"--out={out}"])
    results = json.loads(out.read_text())
    assert {name: list(times) for name, times in results.items()} == {
        "sinusoid": ["metadeconf", "stock_jax"]
    }
    assert "Skipping higher" in capsys.readouterr().out


def test_a_backbone_that_does_not_fit_the_workload_is_refused_before_any_timing():
    with pytest.raises(SystemExit, match="regression has no classes"):
        speed.main(["--workloads=omniglot,sinusoid", "--contenders=protonet"])


def test_a_contender_with_other_losses_is_not_timed():
    workload = Workload(Dense((), False), (2,), None, 1, 2, 2, inner_steps=1)
    turn = (contenders.COMPARED["stock_jax"], workload, with_metadeconf.initial_weights(workload))
    first, second = contenders.take_turn(*turn, None, 0).losses
    with pytest.raises(md.InputError, match="do not compute the same step"):
        contenders.take_turn(*turn, [first, second * 1.01], 0)


@pytest.mark.parametrize(
    "workload",
    [
        WORKLOADS["drug"]._replace(support=500, query=500, tasks=1, inner_steps=2),
        WORKLOADS["lora"]._replace(network=Gpt2Adapters(frozen_blocks=1, rank=1, words=9)),
    ],
    ids=["drug", "lora"],
)
def test_the_operations_counted_are_those_that_xla_counts(workload):
    weights = with_metadeconf.initial_weights(workload)
    gradient = jax.jit(jax.grad(with_stock_jax.outer_loss), static_argnums=1)
    base = with_stock_jax.frozen_weights(workload)
    counted = gradient.lower(weights, workload, workload.episodes(), base).cost_analysis()["flops"]
    assert workload.operations() == pytest.approx(counted, rel=0.02)


@pytest.mark.parametrize(
    ("downsample", "sides", "features"),
    [("stride", (14, 7, 4, 2), 8), ("pool", (28, 14, 7, 3), 2), ("none", (28,) * 4, 2)],
)
def test_a_convolutions_products(downsample, sides, features):
    layers = [side**2 * 9 * inputs * 2 for side, inputs in zip(sides, (1, 2, 2, 2), strict=True)]
    assert Convolutional(2, downsample).products((28, 28, 1), 5) == [*layers, features * 5]
