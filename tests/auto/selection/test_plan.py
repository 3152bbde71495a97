"""Which methods a default fit tries, and that a prior's variants are one program."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import dataset_of

from experiments.datasets.planted import planted
from metadeconf.auto.predictors import network_training
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.selection import plan
from metadeconf.gp.likelihoods import Normal, Positive
from metadeconf.training import programs


@pytest.mark.parametrize(
    ("stages", "loss", "centred", "expected"),
    [
        (2, 0.9, 1.0, {"prior+noise+slow"}),
        (6, 0.9, 0.5, {"prior", "prior+noise+center_inputs"}),
        (6, 0.1, 1.0, {"prior", "mixture"}),
    ],
)
def test_the_second_round_follows_from_the_first(stages, loss, centred, expected):
    dataset, tried = dataset_of(planted("linear", "range", tasks=60, seed=0)), []
    rounds = plan.meta_learners(dataset, [], tried)
    assert {"maml", "paper", "prior+noise"} <= set(map(str, next(rounds)))
    losses = {"prior+noise": loss, "trees": 1.0, "trees+center_inputs": centred}
    tried += [
        SimpleNamespace(method=Method.named(name).under(Normal()), loss=loss, stages=stages)
        for name, loss in losses.items()
    ]
    assert set(map(str, next(rounds))) - {"prior+noise"} == expected


@pytest.mark.slow
def test_a_priors_variants_differ_in_what_they_learn_and_not_in_their_programs(monkeypatch):
    table = planted("linear", "code", tasks=20, seed=0)
    dataset, asked = dataset_of(table.assign(y=np.exp(table.y / 3))), set()
    y, program = dataset.tasks.answers.y, programs._program

    def noted(function, *rest):
        if function is network_training.take_steps:
            asked.add(id(program(function, *rest)))
        return program(function, *rest)

    def first_layer(name, likelihood=Normal(), data=dataset):  # noqa: B008
        method = Method.named(name).under(likelihood.fitted(y))
        training = method.training_set(data, data.tasks.folds >= 0, 0)
        return next(method.family.train(training, [])).predictor.layers[0]["kernel"]

    monkeypatch.setattr(programs, "_program", noted)
    layers = [
        *map(
            first_layer, ["prior+shrink", "prior+noise+shrink", "prior+slow+shrink", "prior+drop"]
        ),
        first_layer("prior+shrink", Positive()),
        first_layer("prior+shrink", data=dataset.without_columns(["x0"])),
    ]
    assert len({layer.tobytes() for layer in layers}) == len(layers)
    assert len(asked) == 1
