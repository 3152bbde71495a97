"""A fitted model: all that `predict` needs."""

import dataclasses
from typing import Any

import numpy as np

from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.model.extrapolation import Extrapolation
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.guard import Guard
from metadeconf.auto.predictors.networks import Network
from metadeconf.auto.predictors.profiles import Profiled
from metadeconf.auto.searching.kinds import Kinds
from metadeconf.base.codec import Stored, decode, encode, find_all
from metadeconf.gp.likelihoods import Likelihood


@dataclasses.dataclass(frozen=True)
class FittedModel(Stored):
    """Holds a trained predictor, with all that is needed to parse new tables for it.

    Attributes:
        schema: Turns a table's columns into the predictor's inputs.
        columns: The names of any "task", "bound" and "weight" columns. Without a task column, tasks
            bring their own classes.
        shots: The size of the support sets that it was trained for.
        predictor: Adapts to support sets and predicts query rows. It usually wraps a blend.
        gives_intervals: Whether the output has prediction intervals by default.
        likelihood: The likelihood of numeric labels.
        fallback: Predicts the tasks that have a support label outside the likelihood's range, such
            as a negative count.
        guard: Finds outlying support labels and unusual tasks, for the warnings.
        extrapolation: Widens the intervals outside the training range.
        usual_weight: A support row of this weight counts once.
        usual_inputs: The training rows' mean inputs, from which `explain` measures effects.
        kinds: The prior that `suggest` uses, if the training tasks were searches.
    """

    schema: Schema
    targets: list[Target]
    columns: dict[str, str]
    shots: int
    predictor: Predictor
    gives_intervals: bool
    likelihood: Likelihood | None = None
    fallback: Predictor | None = None
    guard: Guard | None = None
    extrapolation: Extrapolation | None = None
    usual_weight: float = 1.0
    usual_inputs: np.ndarray | None = None
    kinds: Kinds | None = None

    @property
    def task_column(self) -> str | None:
        return self.columns.get("task")

    @property
    def reads_compounds(self) -> bool:
        """Tells whether the predictor reads molecules' results in other tasks."""
        return bool(self.schema.smiles and find_all(self.predictor, Profiled))

    @property
    def needs_jax(self) -> bool:
        return bool(self.schema.encoded or find_all(self.predictor, Network))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the model in the plain form in which it is stored."""
        return decode, (encode(self),)
