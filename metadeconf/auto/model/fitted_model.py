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
    """Holds a predictor, with the way in which its tables are read.

    Attributes:
        columns: The names of any "task", "bound" and "weight" columns. Without a task column, tasks
            bring their own classes.
        gives_intervals: Whether the output has intervals unasked.
        likelihood: That of numeric labels.
        fallback: Predicts the tasks that have a label outside the likelihood's range.
        guard: Finds wild labels and strange tasks, for the warnings.
        usual_weight: A support row of this weight counts once.
        usual_inputs: The training rows' mean inputs, from which `explain` measures effects.
        kinds: The surfaces of the known tasks, for `suggest`, if they were searches.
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
        return bool(self.schema.smiles and find_all(self.predictor, Profiled))

    @property
    def needs_jax(self) -> bool:
        return bool(self.schema.encoded or find_all(self.predictor, Network))

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (encode(self),)
