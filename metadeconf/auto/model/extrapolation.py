"""The variance of a prediction beyond the training inputs' range, where no slope has been seen."""

import dataclasses

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import Predictive


@dataclasses.dataclass(frozen=True)
class Extrapolation(Stored):
    """Beyond what training and the support set have shown, each input has an unknown slope.

    Attributes:
        inputs: The inputs that are watched.
        lowest, highest: Their range in training.
        slope: The standard deviation of that slope, in standardised latent labels for each
            standard deviation of an input.
    """

    inputs: list[int]
    lowest: list[float]
    highest: list[float]
    slope: float = 0.75

    @classmethod
    def of(cls, dataset: Dataset, unused: list[str]) -> "Extrapolation":
        """Watches the numbers that the model uses, and each time since a task's origin."""
        schema, tasks = dataset.schema, dataset.tasks
        # A column that has a logarithm is measured by that.
        inputs = [
            schema.places[column.name][bool(column.logarithm)]
            for column in schema.numbers
            if column.name not in unused and not column.grouping
        ]
        numbers = dataset.stored[tasks.owners >= 0][:, inputs] if inputs else np.zeros((1, 0))
        times = [
            schema.places[column.name][1] for column in schema.times if column.name not in unused
        ]
        spans = [np.zeros((1, len(times)))]
        if times:
            seen = ScoringSet.joined(list(dataset.scoring_sets.values())).episodes
            spans += [
                rows.x[rows.mask][:, times] for batch in dataset.batches(seen) for rows in batch
            ]
        lowest, highest = (
            [*end(numbers, axis=0).tolist(), *end(np.concatenate(spans), axis=0).tolist()]
            for end in (np.min, np.max)
        )
        return cls([*inputs, *times], lowest, highest)

    def excess(self, episodes: Episodes) -> np.ndarray:
        """Tells how far each query row lies outside, in standard deviations, `[tasks, rows]`."""
        if not self.inputs:
            return np.zeros(episodes.query.mask.shape)
        known, asked = (np.nan_to_num(rows.x[..., self.inputs]).astype(float) for rows in episodes)
        real = episodes.support.mask[..., None]
        lowest = np.minimum(self.lowest, known.min(1, where=real, initial=np.inf, keepdims=True))
        highest = np.maximum(self.highest, known.max(1, where=real, initial=-np.inf, keepdims=True))
        return np.linalg.norm(asked - np.clip(asked, lowest, highest), axis=-1)

    def widened(self, made: Predictive, episodes: Episodes) -> Predictive:
        excess = self.excess(episodes)
        variances = np.square(self.slope * excess).repeat(made.zeros.shape[1] // excess.shape[1], 1)
        return dataclasses.replace(made, variances=made.variances + variances[:, None])
