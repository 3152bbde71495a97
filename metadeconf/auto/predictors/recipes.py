"""The networks that `fit` can train, and the hyperparameters that it gives them.

The values are rules of thumb, unless a comment derives them. A stored model holds its own
`Architecture`, so anything here can be changed.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from metadeconf.auto.dataset.encoders import FEATURE_NORM
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.architecture import Architecture, Call
from metadeconf.auto.predictors.learners import built
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.base.parts import Need
from metadeconf.gp.likelihoods import Likelihood

# With this cure the network learns at a fraction of the rate, so that the rest is fitted first.
SLOW, SLOW_PACE = "slow", 0.2
NOISE = "noise"
# The number of bins for the cure `bins`.
_BINS = 5
# Rows of more inputs than this get layers twice as wide, and fewer inner steps.
_WIDE_INPUTS = 256
# For images: the tasks in an outer step, and the size of the customary four-block convnet.
_IMAGE_TASK_BATCH, _FILTERS, _BLOCKS = 2, 32, 4
# A rough ratio of the work of a step with second derivatives to that of a closed-form step.
_UNROLLED_COST = 8


class Roles(NamedTuple):
    """The indices of the prepared inputs that a backbone or regularizer treats specially.

    A role that no input has is None.

    Attributes:
        idle: Inputs that only identify the task.
        time: Times since the task's origin.
        fingerprint: A molecule's bits.
        indicators: One-hot inputs that name a row's target.
        mean, groups, bound: The columns of `Preparation.hidden`.
        likelihood: The likelihood of the prepared labels.
    """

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
        backbone: Returns the call that builds the backbone.
        steps, task_batch: The outer steps on a small table, and the tasks in each.
        stages: The shares of the steps at which it is scored.
        width, activation: Those of the two hidden layers, for a table of few inputs.
        outer: The outer optimizer's settings that differ from the defaults, for such a table.
        gives_intervals: Whether it predicts a variance for each row.
        fills_classes: Whether it can predict a class that the support set lacks.
        is_prior: Whether it is the task prior, which models the labels through their likelihood.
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
        """Returns the full description of the learner, with sizes and rates that suit the data."""
        schema, ways = dataset.schema, preparation.ways
        roles = Roles() if schema.image_size else _roles(dataset, preparation)
        backbone, wide = self.backbone(roles), _is_wide(dataset)
        # A step on the first layer grows with a row's squared length. A molecule sets some 50 bits.
        length = len(schema.places) + 49 * bool(schema.bits) + FEATURE_NORM**2 * len(schema.encoded)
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
        # A prior always has `InputNoise`, which `learners.adjusted` may turn off.
        wanted = {*regularizers, *[NOISE] * self.is_prior}
        parts = [part(roles, ways) for name, part in REGULARIZERS.items() if name in wanted]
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
    """Tells whether a row has so many inputs that it gets the settings for wide data."""
    return math.prod(dataset.schema.row_shape) > _WIDE_INPUTS


def _roles(dataset: Dataset, preparation: Preparation) -> Roles:
    """Finds the prepared inputs that have each role."""
    schema = dataset.schema
    places = {
        "idle": preparation.places_of(schema.inputs_of(dataset.identity.idle(schema))),
        "time": preparation.places_of(schema.relative_times),
        "fingerprint": preparation.places_of(schema.inputs_of(filter(None, [schema.smiles]))),
        "indicators": preparation.indicators,
        **{role: preparation.hidden.get(role, ()) for role in ("mean", "groups", "bound")},
    }
    filled = {role: list(indices) for role, indices in places.items() if indices}
    return Roles(**filled, likelihood=preparation.prepared_likelihood)


def _prior(roles: Roles) -> Call:
    """Returns the call that builds the task prior's backbone."""
    columns = {"time": roles.time, "tanimoto": roles.fingerprint, "outputs": roles.indicators}
    settings = {
        "components": 3,
        "rank": 8,
        "likelihood_weight": 0.5,
        "likelihood": roles.likelihood,
    }
    hidden = {"mean": roles.mean, "groups": roles.groups, "bound": roles.bound}
    return "task_prior", settings | columns | hidden


def _fixed(name: str, **settings: Any) -> Callable[..., Call]:
    """Returns a function that ignores its arguments, and always gives this `Call`."""
    return lambda *_: (name, settings)


# Stages that are dense at the start. A closed-form backbone learns so quickly that, with few tasks,
# its best comes very early.
_EARLY_STAGES = (0.04, 0.08, 0.15, 0.25, 0.4, 0.65, 1.0)
# The default arguments of `learners._optimizer`.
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
        lambda roles: (
            "gaussian_process",
            {"tanimoto": roles.fingerprint, "likelihood_weight": 1.0},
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
    "swap": lambda roles, _: ("feature_swap", {"columns": roles.idle}),
    "label_scale": _fixed("label_scale"),
    "mlti": _fixed("mlti"),
    "metamix": _fixed("metamix"),
    NOISE: _fixed("input_noise", rate=0.1, deviation=0.15),
}
