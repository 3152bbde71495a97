"""Every method, for the tests that all must pass. A new one adds a line to METHODS."""

from typing import Any, NamedTuple

import optax

import metadeconf as md

BODY, FIRST_LAYER = ("model",), ("model/Dense_0",)


class Case(NamedTuple):
    backbone: Any = None
    regularizers: Any = ()
    inner: Any = None
    ways: int | None = None
    not_adapted: tuple[str, ...] = ()
    pairs_tasks: bool = False
    penalises_batch: bool = False
    random_at_test: bool = False
    pretrained: bool = False


METHODS = {
    "maml": Case(md.maml()),
    "anil": Case(md.anil(), not_adapted=BODY),
    "meta_sgd": Case(md.meta_sgd()),
    "t_net": Case(md.t_net()),
    "cavia": Case(md.cavia(), not_adapted=("model", "head")),
    "cavia at a site": Case(md.cavia(3, site="layer1"), not_adapted=("model", "head")),
    "reptile": Case(md.reptile()),
    "imaml": Case(md.imaml(2.0, solver_steps=2, damping=1.0)),
    "protonet": Case(md.protonet(), ways=3, not_adapted=BODY),
    "ridge": Case(md.ridge(), ways=3, not_adapted=BODY),
    "mixture": Case(md.mixture(3, 2), not_adapted=BODY),
    "gaussian_process": Case(md.gaussian_process(tanimoto=[0, 2]), not_adapted=BODY),
    "task_prior": Case(md.task_prior(2, 2, time=[0]), not_adapted=BODY),
    "task_prior for classes": Case(md.task_prior(2, 2), ways=3, not_adapted=BODY),
    "in_context": Case(md.in_context(4, 1, 2), not_adapted=BODY),
    "feature_swap": Case(regularizers=md.feature_swap([1]), pairs_tasks=True),
    "label_scale": Case(regularizers=md.label_scale()),
    "input_scale": Case(regularizers=md.input_scale()),
    "mlti": Case(regularizers=md.mlti(), ways=3, pairs_tasks=True),
    "query_dropout": Case(regularizers=md.query_dropout(0.3)),
    "bins": Case(regularizers=md.bins(3, label_range=(-1, 1))),
    "metamix": Case(regularizers=md.metamix()),
    "channel_shuffle": Case(regularizers=md.channel_shuffle(1.0), ways=3),
    "query_mixup": Case(regularizers=md.query_mixup()),
    "label_shift": Case(regularizers=md.label_shift()),
    "label_shuffle": Case(regularizers=md.label_shuffle(), ways=3),
    "mr_weights": Case(regularizers=md.mr_weights(1e-2, deviation=0.1), not_adapted=FIRST_LAYER),
    "mr_activations": Case(regularizers=md.mr_activations(), not_adapted=FIRST_LAYER),
    "dropgrad": Case(regularizers=md.dropgrad(0.3)),
    "meta_dropout": Case(regularizers=md.meta_dropout(2), random_at_test=True),
    "taml by entropy": Case(regularizers=md.taml(measure="entropy"), ways=3),
    "taml by inequality": Case(regularizers=md.taml(), penalises_batch=True),
    "ifsl": Case(regularizers=md.ifsl(2)),
    "ifsl class-wise": Case(regularizers=md.ifsl(2, class_wise=True), ways=3, pretrained=True),
    "weight_decay": Case(regularizers=md.weight_decay(0.1)),
    "learned rates": Case(inner=md.InnerLoop(2, 0.1, learn_rates=True)),
    "inner adam": Case(inner=md.InnerLoop(2, optimizer=optax.adam(0.05, eps=1e-3))),
    "not_adapted": Case(inner=md.InnerLoop(2, 0.1, not_adapted="Dense_0"), not_adapted=FIRST_LAYER),
}
