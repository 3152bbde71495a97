"""A fitted model: all that `predict` needs."""

import dataclasses
from typing import Any

import numpy as np

from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.model.extrapolation import Extrapolation
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.guard import Guard
from metadeconf.auto.predictors.preparation import Inputs
from metadeconf.auto.predictors.profiles import Profiled
from metadeconf.auto.predictors.unseen import Imputed, InPeriod, periods_of, spreads_of
from metadeconf.auto.selection.search import Choice
from metadeconf.base.codec import Stored, decode, encode, find_all, replace_all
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

    @classmethod
    def of(
        cls, dataset: Dataset, choice: Choice, fallback: Predictor | None, gives_intervals: bool
    ) -> "FittedModel":
        """Builds the model from methods that were trained on all tasks."""
        tasks, spreads, periods = dataset.tasks, spreads_of(dataset), periods_of(dataset)
        numeric, reads_table = not tasks.ways, not dataset.schema.reads_images

        def for_any_inputs(predictor: Predictor) -> Predictor:
            dated = InPeriod(predictor, periods) if periods and dataset.task_column else predictor
            return Imputed(dated, spreads) if spreads else dated

        model = cls(
            dataset.schema,
            tasks.targets,
            dataset.columns,
            tasks.shots,
            for_any_inputs(choice.predictor),
            gives_intervals and numeric,
            choice.parts[0].method.likelihood if numeric else None,
            fallback and for_any_inputs(fallback),
            choice.guard,
            Extrapolation.of(dataset, choice) if numeric else None,
            tasks.usual_weight,
            _usual_inputs(dataset) if reads_table else None,
        )
        return replace_all(model, Inputs, Inputs.for_new_tasks)

    @property
    def task_column(self) -> str | None:
        return self.columns.get("task")

    @property
    def reads_compounds(self) -> bool:
        return bool(find_all(self.predictor, Profiled))

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (encode(self),)


def _usual_inputs(dataset: Dataset) -> np.ndarray:
    batch = next(dataset.batches(dataset.fold_scoring_sets[0].episodes))
    batches = dataset.batches(dataset.scoring_sets["train"].first(256).episodes)
    width = dataset.schema.row_shape[0]
    rows = [rows.x[rows.mask][:, :width] for own in (batch, *batches) for rows in own]
    return np.concatenate(rows).mean(0)
