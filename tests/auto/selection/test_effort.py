"""The work that a fit leaves out: some folds of many tasks, and methods that cannot win."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import dataset_of, quick_fits

from experiments.datasets.planted import planted
from metadeconf import auto
from metadeconf.auto.predictors.base import distribution_around
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.selection.cross_validation import CrossValidation
from metadeconf.auto.selection.effort import Effort
from metadeconf.auto.selection.workers import Workers
from metadeconf.gp.likelihoods import Normal


@pytest.mark.parametrize(
    ("name", "errors", "stops"),
    [
        ("mixture", [9, 5.1, 5], True),
        ("mixture", [20, 10, 5], False),  # Three more halvings would beat the best, which is 1.
        ("mixture", [9, 1.5, 1.5], False),
        ("mixture", [5.1, 5], False),
        ("maml", [9, 5.1, 5], False),
    ],
)
def test_only_a_method_that_stays_far_behind_is_stopped(name, errors, stops):
    dataset = dataset_of(planted("linear", "nothing", tasks=20, seed=0))
    validation = CrossValidation(Effort.of(dataset, named=False), Workers(), None, print)
    best = Method("prior").under(Normal())
    validation.tried[best] = SimpleNamespace(method=best, loss=1.0)
    labels = validation.bands[-1].labels.values[..., None]
    points = [
        SimpleNamespace(distribution=distribution_around(labels + np.sqrt(error)))
        for error in errors
    ]
    assert validation._cannot_win(Method(name).under(Normal()), points) == stops


@pytest.mark.slow
@quick_fits(audit=True, all_folds=True, refit=False)
def test_two_folds_of_many_tasks_still_find_a_shortcut(optimising):
    table = planted("linear", "code", tasks=420, seed=0)
    effort = Effort.of(dataset_of(table), named=True)
    assert (effort.folds, effort.members) == (2, 4)
    results = auto.fit(table, task="task", target="y", shots=5, method="maml", steps=1000)
    assert results.audits["maml"]["verdict"] == "memorized"
