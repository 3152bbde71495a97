"""The README's first command, and the options of a run that it does not use."""

import json

import jax
import numpy as np
import pytest
from helpers import KEY, benchmark_of, make_episodes
from PIL import Image

import metadeconf as md
from experiments import sinusoid
from experiments.harness.first_weights import redrawn
from metadeconf.base.files import MODEL


@pytest.mark.slow
def test_the_tour_shows_three_runs_on_the_same_tasks_and_keeps_our_own_results(tmp_path, capsys):
    short = "--steps=2 --validation_tasks=12 --test_tasks=12 --width=4 --mixture_heads=2 --shots=4"
    flagfile = "--flagfile=experiments/flagfiles/sinusoid_tour.cfg"
    sinusoid.main([flagfile, *short.split(), "--track", f"--workdir={tmp_path}"])
    paths = [tmp_path / "results.json", *tmp_path.glob("rivals/*/results.json")]
    main_run, *rivals = (json.loads(path.read_bytes()) for path in paths)
    assert main_run["flags"]["backbone"] == "mixture"
    assert sorted(results["flags"]["regularizers"] for results in rivals) == [
        ["dropout", "bins"],
        ["none"],
    ]
    printed = capsys.readouterr().out
    for results in (main_run, *rivals):
        assert results["audit"]["test"]["constant"] == main_run["audit"]["test"]["constant"]
        assert f"{results['test']['mean']:.2f} ± {results['test']['ci95']:.2f}" in printed
    assert f"A constant scores {main_run['audit']['test']['constant']['mean']:.2f}" in printed
    with Image.open(tmp_path / "plots" / "tour.png") as plot:
        assert np.asarray(plot).std() > 0
    (tracked,) = main_run["history"]
    assert tracked["test"] == pytest.approx(main_run["test"]["mean"], rel=1e-4)
    before = main_run["audit"]["train"]["before"]["mean"]
    assert tracked["train_before"] == pytest.approx(before, rel=1e-4)


@pytest.mark.parametrize(("name", "head_variance"), [("glorot", 2 / 230), ("unit_head", 1)])
def test_an_initializer_gives_each_layer_its_published_variance(name, head_variance):
    learner = md.learner(md.models.mlp((200,), first_bias_range=1.0), md.classification(30))
    state = md.init(learner, KEY, make_episodes(row=(50,), ways=30))
    weights = jax.device_get(redrawn(state, name, KEY).params["weights"])
    hidden = weights["model"]["Dense_0"]
    assert hidden["kernel"].var() == pytest.approx(2 / 250, rel=0.05)
    assert weights["head"]["kernel"].var() == pytest.approx(head_variance, rel=0.05)
    assert not hidden["bias"].any()


@pytest.mark.slow
def test_a_run_starts_from_its_initializer(tmp_path):
    still = (
        "--regularizers=none --steps=1 --outer_learning_rate=0 --validation_tasks=2 --test_tasks=2"
    )
    arguments = [*still.split(), "--initializer=unit_head", f"--workdir={tmp_path}"]
    sinusoid.main(arguments)
    learner = benchmark_of(sinusoid, *arguments).learner
    head = md.load(tmp_path / MODEL, learner).params["weights"]["head"]["kernel"]
    assert 0.5 < head.var() < 2  # Flax's own would give 1/40.
