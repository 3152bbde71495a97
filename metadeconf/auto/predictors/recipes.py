"""The meta-learners that `fit` can name, and the settings that it gives them.

A stored model holds its own `Architecture`, so anything here can be changed.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from metadeconf.auto.dataset.encoders import LENGTH
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.architecture import Architecture, Call
from metadeconf.auto.predictors.learners import built
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.base.parts import Need
from metadeconf.gp.likelihoods import Likelihood

# With this cure the network learns at a fraction of the rate, so that the rest is fitted first.
SLOW, SLOW_PACE = "slow", 0.2
NOISE = "noise"
_BINS = 5
_WIDE_INPUTS = 256
_IMAGE_TASK_BATCH, _FILTERS, _BLOCKS = 2, 32, 4
# How many times the work of a closed-form step a step with second derivatives is.
_UNROLLED_COST = 8


class Roles(NamedTuple):
    """Holds the prepared inputs that have a role, or None, and the prepared labels' likelihood."""

    idle: list[int] | None = None
    time: list[int] | None = None
    fingerprint: list[int] | None = None
    indicators: list[int] | None = None
    mean: list[int] | None = None
    groups: list[int] | None = None
    bound: list[int] | None = None
    likelihood: Likelihood | None = None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Says how one kind of network is built and trained.

    Attributes:
        steps, task_batch: The outer steps on a small table, and the tasks in each.
        stages: The shares of the steps at which it is scored.
        width, activation: Those of the two hidden layers, for a table of few inputs.
        outer: The outer optimizer's settings, for such a table.
        fills_classes: Whether it can predict a class that the support set lacks.
        is_prior: Whether it is the task prior, which has a model of the labels themselves.
    """

    backbone: Callable[[Roles], Call]
    steps: int = 1200
    task_batch: int = 8
    stages: tuple[float, ...] = (0.2, 0.4, 0.6, 0.8, 1.0)
    width: int = 64
    activation: str = "relu"
    outer: tuple[tuple[str, float], ...] = ()
    gives_intervals: bool = False
    fills_classes: bool = True
    is_prior: bool = False

    def tasks_in_a_step(self, dataset: Dataset) -> int:
        return _IMAGE_TASK_BATCH if dataset.schema.image_size else self.task_batch

    def step_cost(self, dataset: Dataset) -> float:
        """Estimates how many multiplications the forward pass of an outer step takes."""
        schema, copies = dataset.schema, len(dataset.tasks.targets)
        support, query = (
            copies * rows.x.shape[1] for rows in dataset.scoring_sets["train"].episodes
        )
        inputs, width = math.prod(schema.row_shape), self._width(dataset)
        per_row = 330 * inputs if schema.image_size else (inputs + width) * width
        if Need.INNER_STEPS in built(self.backbone(Roles())).lacks:
            per_row += 10 * support * (support + 10)
        else:
            per_row *= _UNROLLED_COST
        return self.tasks_in_a_step(dataset) * (support + query) * per_row

    def architecture(
        self, regularizers: Sequence[str], dataset: Dataset, preparation: Preparation, steps: int
    ) -> Architecture:
        schema, ways = dataset.schema, preparation.ways
        inputs = Roles() if schema.image_size else _inputs(dataset, preparation)
        backbone, wide = self.backbone(inputs), _is_wide(dataset)
        # A step on the first layer grows with a row's squared length. A molecule sets some 50 bits.
        length = len(schema.places) + 49 * bool(schema.bits) + LENGTH**2 * len(schema.encoded)
        rate = (0.3 if ways else 0.05) / max(1, length / 30)
        inner = {
            "steps": 2 if wide else 3,
            "learning_rate": rate,
            # The mean over M bins divides the head's rate by M.
            "head_learning_rate": rate * (_BINS if "bins" in regularizers else 1),
            "clip": 10.0,
            # Nobody tunes the inner rates here, so they are learned.
            "learn_rates": Need.UNROLLING not in built(backbone).lacks
            and backbone[0] != "meta_sgd",
        }
        outer = _OUTER | dict(self.outer) | {"steps": steps}
        outer["rate"] /= 3 if wide and not schema.image_size else 1
        # A prior always has the part for noise, which `adjusted` may turn off.
        wanted = {*regularizers, *[NOISE] * self.is_prior}
        parts = [part(inputs, ways) for name, part in REGULARIZERS.items() if name in wanted]
        return Architecture(
            self._network(dataset, preparation), backbone, parts, inner, outer, ways
        )

    def _width(self, dataset: Dataset) -> int:
        return 2 * self.width if _is_wide(dataset) else self.width

    def _network(self, dataset: Dataset, preparation: Preparation) -> Call:
        if dataset.schema.image_size:
            return "convnet", {"filters": _FILTERS, "blocks": _BLOCKS, "downsample": "stride"}
        layers = {"widths": [self._width(dataset)] * 2, "activation": self.activation}
        fixed = {"batch_norm": False, "first_bias_range": 1.0}
        return "mlp", layers | fixed | {"spare": sum(map(len, preparation.hidden.values()))}


def _is_wide(dataset: Dataset) -> bool:
    return math.prod(dataset.schema.row_shape) > _WIDE_INPUTS


def _inputs(dataset: Dataset, preparation: Preparation) -> Roles:
    schema = dataset.schema
    places = {
        "idle": preparation.places_of(schema.inputs_of(dataset.identity.idle(schema))),
        "time": preparation.places_of(schema.relative_times),
        "fingerprint": preparation.places_of(schema.inputs_of(filter(None, [schema.smiles]))),
        "indicators": preparation.indicators,
        **{role: preparation.hidden.get(role, ()) for role in ("mean", "groups", "bound")},
    }
    filled = {role: list(own) for role, own in places.items() if own}
    return Roles(**filled, likelihood=preparation.own_likelihood)


def _prior(inputs: Roles) -> Call:
    columns = {"time": inputs.time, "tanimoto": inputs.fingerprint, "outputs": inputs.indicators}
    settings = {
        "components": 3,
        "rank": 8,
        "likelihood_weight": 0.5,
        "likelihood": inputs.likelihood,
    }
    hidden = {"mean": inputs.mean, "groups": inputs.groups, "bound": inputs.bound}
    return "task_prior", settings | columns | hidden


def _fixed(name: str, **settings: Any) -> Callable[..., Call]:
    return lambda *_: (name, settings)


# A closed-form backbone learns so quickly that, with few tasks, its best comes very early.
_EARLY_STAGES = (0.04, 0.08, 0.15, 0.25, 0.4, 0.65, 1.0)
_OUTER = {"rate": 3e-3, "final_share": 0.0, "clip": 10.0, "decay": 0.0, "memory": 0.98}
BACKBONES: dict[str, Recipe] = {
    "prior": Recipe(
        _prior,
        steps=1000,
        task_batch=16,
        width=32,
        activation="silu",
        outer=(("rate", 1.5e-2), ("final_share", 0.3), ("clip", 2.0), ("decay", 0.15)),
        stages=_EARLY_STAGES,
        gives_intervals=True,
        is_prior=True,
    ),
    "maml": Recipe(_fixed("maml")),
    "anil": Recipe(_fixed("anil")),
    "meta_sgd": Recipe(_fixed("meta_sgd")),
    "t_net": Recipe(_fixed("t_net")),
    "ridge": Recipe(_fixed("ridge", penalty=1.0), fills_classes=False),
    "protonet": Recipe(_fixed("protonet"), fills_classes=False),
    "gp": Recipe(
        lambda inputs: (
            "gaussian_process",
            {"tanimoto": inputs.fingerprint, "likelihood_weight": 1.0},
        ),
        steps=3000,
        stages=_EARLY_STAGES,
        gives_intervals=True,
    ),
    "mixture": Recipe(
        _fixed("mixture", heads=16, size=4, likelihood_weight=1.0),
        steps=3000,
        stages=_EARLY_STAGES,
        gives_intervals=True,
    ),
}
REGULARIZERS: dict[str, Callable[[Roles, int | None], Call]] = {
    "dropout": _fixed("query_dropout", rate=0.1),
    # Latent labels are standardised, so nearly all lie in this range.
    "bins": lambda _, ways: (
        "bins",
        {"count": _BINS, "weight": 0.2, "label_range": None if ways else [-2.5, 2.5]},
    ),
    "swap": lambda inputs, _: ("feature_swap", {"columns": inputs.idle}),
    "label_scale": _fixed("label_scale"),
    "mlti": _fixed("mlti"),
    "metamix": _fixed("metamix"),
    NOISE: _fixed("input_noise", rate=0.1, deviation=0.15),
}
