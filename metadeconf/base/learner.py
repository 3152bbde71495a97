"""The settings of a meta-learner, which never change once it is built."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from metadeconf.base.equality import comparable
from metadeconf.base.errors import require, require_count, require_number
from metadeconf.base.head import Head, LinearHead
from metadeconf.base.model import Model
from metadeconf.base.objectives import Objective
from metadeconf.base.parts import Backbone, Need, Part, Regularizer
from metadeconf.base.step_weights import StepWeights, annealed_weights

Devices = tuple[Any, ...] | None


@dataclasses.dataclass(frozen=True)
class InnerLoop:
    """Says how the learner adapts to a task.

    Attributes:
        steps: Gradient steps on the support set in meta-training.
        learning_rate: The size of those steps; 0.01 unless there is an `optimizer`. It may be
            traced, so a sweep can build the learner under `jax.vmap`.
        first_order: Treat inner gradients as constants in the meta-gradient.
        test_steps: Steps in `adapt` and evaluation; `steps` by default.
        step_weights: The multi-step loss: a weight for the query loss after each step, or a
            function `(outer_step, steps) -> weights` such as `annealed_weights`. By default only
            the last step is scored.
        head_learning_rate: The head's own rate; `learning_rate` by default. Averaging M bins
            divides the head's effective rate by M, so tune this when comparing with `bins`.
        clip: Limit each inner gradient entry to `±clip`.
        remat: Recompute each step in the backward pass, which saves memory and costs time.
        optimizer: An optax optimizer, with its own rate, in place of plain gradient descent. Its
            state starts afresh in each task.
        learn_rates: Meta-learn a rate for each weight array and step, as in MAML++. Further test
            steps use the last.
        not_adapted: Layers or modules of the model that are meta-learned but never adapted, by
            their paths, such as "encoder" or "decoder/Conv_0", with or without "model/" in front.
            `*` matches anything.
        objective: The loss of the inner steps, if it is not the learner's. It gets the labels as
            the learner's objective encodes them, so classes are one-hot. If it runs the model
            itself, the support rows may have `y=None`.
    """

    steps: int = 5
    learning_rate: float | None = None
    _: dataclasses.KW_ONLY
    first_order: bool = False
    test_steps: int | None = None
    step_weights: Sequence[float] | StepWeights | None = None
    head_learning_rate: float | None = None
    clip: float | None = None
    remat: bool = False
    optimizer: optax.GradientTransformation | None = None
    learn_rates: bool = False
    not_adapted: Sequence[str] = ()
    objective: Objective | None = None

    def __post_init__(self) -> None:
        require_count("The inner loop's steps", self.steps, least=0)
        if self.test_steps is not None:
            require_count("test_steps", self.test_steps, least=0)
        if self.clip is not None:
            require_number("clip", self.clip, positive=True)
        names = [self.not_adapted] if isinstance(self.not_adapted, str) else self.not_adapted
        object.__setattr__(self, "not_adapted", tuple(names))
        require(
            self.objective is None or isinstance(self.objective, Objective),
            f"The inner objective is {self.objective!r}; make one with md.objective or "
            "md.model_objective.",
        )
        self._settle_rates()
        self._settle_step_weights()

    def _settle_rates(self) -> None:
        """Checks the inner rates and the inner optimizer, and fills in the default rate."""
        require(self.steps or not self.learn_rates, "learn_rates needs steps above 0.")
        if self.optimizer is not None:
            require(
                hasattr(self.optimizer, "update"),
                f"The inner optimizer is {self.optimizer!r}; give one such as optax.adam(0.01).",
            )
            require(
                self.learning_rate is None and self.head_learning_rate is None,
                "An inner optimizer has its own rate, as in optax.adam(0.01); leave out "
                "learning_rate and head_learning_rate.",
            )
            return
        if self.learning_rate is None:
            object.__setattr__(self, "learning_rate", 0.01)
        for name in ("learning_rate", "head_learning_rate"):
            rate = getattr(self, name)
            if rate is not None and not (isinstance(rate, jax.core.Tracer) and rate.shape == ()):
                require_number(f"The inner {name}", rate)

    def _settle_step_weights(self) -> None:
        """Checks `step_weights`, and makes a sequence of them a hashable tuple."""
        if self.step_weights is not None:
            require(self.steps, "step_weights need an inner step to weigh; set steps above 0.")
        require(
            self.step_weights is not annealed_weights,
            "step_weights is the function annealed_weights; call it, as annealed_weights(horizon).",
        )
        if self.step_weights is not None and not callable(self.step_weights):
            require(
                np.ndim(self.step_weights) == 1,
                f"step_weights is {self.step_weights!r}; give a weight for each inner step, or a "
                "schedule such as md.annealed_weights(horizon).",
            )
            weights = tuple(float(weight) for weight in self.step_weights)
            require(
                len(weights) == self.steps,
                f"There are {len(weights)} step_weights for {self.steps} inner steps; "
                "give one weight per step.",
            )
            for weight in weights:
                require_number("A step weight", weight)
            require(any(weights), "All step_weights are 0; give at least one step a weight.")
            object.__setattr__(self, "step_weights", weights)


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """Holds the parts that `learner` bundles. Build one with that function.

    Attributes:
        model, objective, backbone, regularizers, optimizer, inner: What `learner` was given.
        parts: The backbone and the regularizers.
    """

    model: Model
    objective: Objective
    backbone: Backbone
    regularizers: tuple[Regularizer, ...]
    optimizer: optax.GradientTransformation
    inner: InnerLoop
    transductive: bool
    tasks_at_once: int | None
    devices: Devices = None
    compute_dtype: Any = None
    adds_head: bool = True
    running_averages: bool = False

    def __post_init__(self) -> None:
        # `jit` hashes and compares its static arguments at every call, so the key is made once.
        key = comparable([getattr(self, field.name) for field in dataclasses.fields(self)])
        vars(self).update(_key=key, _hash=hash(key))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Learner) and vars(self)["_key"] == vars(other)["_key"]
        )

    def __hash__(self) -> int:
        return vars(self)["_hash"]

    @property
    def parts(self) -> tuple[Part, ...]:
        """Returns the backbone and then the regularizers, in the order of `params["parts"]`."""
        return (self.backbone, *self.regularizers)

    @property
    def head(self) -> Head:
        """Returns the head that a part brings, or else the linear one."""
        return next((part.head for part in self.parts if part.head), LinearHead())

    @property
    def train_steps(self) -> int:
        """Returns the number of inner steps in meta-training. A closed-form solve counts as one."""
        return 1 if Need.INNER_STEPS in self.backbone.lacks else self.inner.steps

    @property
    def test_steps(self) -> int:
        """Returns the default number of inner steps in `adapt` and evaluation."""
        return self.train_steps if self.inner.test_steps is None else self.inner.test_steps

    def objective_for(self, role: str) -> Objective:
        """Returns the objective of the "support" rows, or of the "query" rows."""
        return (role == "support" and self.inner.objective) or self.objective

    def regularizers_with(self, params: Any) -> Iterator[tuple[int, Regularizer, Any]]:
        """Yields each regularizer as `(its index in parts, the regularizer, its parameters)`."""
        for index, part in enumerate(self.regularizers, start=1):
            yield index, part, params["parts"][index]
