"""Builds a learner from its parts, and refuses those that cannot work together."""

from collections.abc import Iterable
from typing import Any

import optax

from metadeconf.backbones.maml import maml
from metadeconf.errors import require, require_count
from metadeconf.models.adapters import as_model
from metadeconf.objectives import Objective
from metadeconf.parts import Backbone, Regularizer
from metadeconf.settings import InnerLoop, Learner


def learner(
    model: Any,
    objective: Objective,
    *,
    backbone: Backbone | None = None,
    regularizers: Iterable[Regularizer] | Regularizer = (),
    optimizer: optax.GradientTransformation | None = None,
    inner: InnerLoop | None = None,
    transductive: bool = False,
    tasks_at_once: int | None = None,
) -> Learner:
    """Bundles a model and a method into a frozen, hashable learner.

    Args:
        model: Maps rows to features; the library adds the output layer. One of `models`, a Flax
            Linen or NNX module, or a pair `(init(key, x), apply(weights, x))`.
        objective: `regression()` or `classification(ways)`.
        backbone: What adapts and how; `maml()` by default.
        regularizers: Parts such as `query_dropout` and `bins`, which act in this order.
        optimizer: The outer optimizer; `optax.adam(1e-3)` by default.
        inner: The inner loop; `InnerLoop()` by default.
        transductive: Whether batch norm takes its statistics from the query rows themselves, as
            the published benchmarks do. By default it takes the support set's, so that a
            prediction does not depend on the other query rows.
        tasks_at_once: How many tasks `vmap` runs together. It changes speed and memory only. By
            default it is 1 for images on a CPU, and otherwise 64.
    """
    built = Learner(
        model=as_model(model),
        objective=objective,
        backbone=maml() if backbone is None else backbone,
        regularizers=_as_tuple(regularizers),
        optimizer=optax.adam(1e-3) if optimizer is None else optimizer,
        inner=InnerLoop() if inner is None else inner,
        transductive=transductive,
        tasks_at_once=tasks_at_once,
    )
    _check(built)
    return built


def _as_tuple(regularizers: Any) -> tuple[Regularizer, ...]:
    several = isinstance(regularizers, Iterable) and not isinstance(regularizers, str)
    return tuple(regularizers) if several else (regularizers,)


def _check(built: Learner) -> None:
    def expect(name: str, value: object, fits: bool, example: str) -> None:
        require(fits, f"{name} is {value!r}; give a value such as {example}.")

    objective, optimizer = built.objective, built.optimizer
    expect("objective", objective, hasattr(objective, "metric_name"), "md.regression()")
    expect("backbone", built.backbone, isinstance(built.backbone, Backbone), "md.maml()")
    expect("optimizer", optimizer, hasattr(optimizer, "update"), "optax.adam(1e-3)")
    expect("inner", built.inner, isinstance(built.inner, InnerLoop), "md.InnerLoop(steps=5)")
    for part in built.regularizers:
        expect("A regularizer", part, isinstance(part, Regularizer), "md.query_dropout(0.1)")
    if built.tasks_at_once is not None:
        require_count("tasks_at_once", built.tasks_at_once)
    for index, member in enumerate(built.parts):
        member.check(objective, built.parts[:index] + built.parts[index + 1 :])
