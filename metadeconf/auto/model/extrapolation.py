"""The variance of a prediction for what training never showed: a far input, or a new level."""

import dataclasses

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.cures import of_groupings
from metadeconf.auto.predictors.level_effects import effect_variances
from metadeconf.auto.selection.search import Choice
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import Predictive


@dataclasses.dataclass(frozen=True)
class Extrapolation(Stored):
    """Beyond what training and the support set have shown, each input has an unknown slope.

    Attributes:
        inputs: The inputs that are watched.
        lowest, highest: Their range in training.
        spans: How many of the last ones are times since the support set, which needs support rows.
        codes, level_variances: Each grouping's input, and for each target the variance that a new
            level adds to what the blend already allows for.
        slope: The standard deviation of that slope, in standardised latent labels for each
            standard deviation of an input.
    """

    inputs: list[int]
    lowest: list[float]
    highest: list[float]
    spans: int
    codes: list[int]
    level_variances: np.ndarray
    slope: float = 0.75

    @classmethod
    def of(cls, dataset: Dataset, choice: Choice) -> "Extrapolation":
        """Watches the numbers that the model uses, and each time since a task's origin."""
        schema, tasks, unused = dataset.schema, dataset.tasks, choice.unused(dataset)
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
        codes = [schema.row_shape[0] + place for place in range(len(dataset.pairs))]
        variances = _level_variances(dataset, choice)
        return cls([*inputs, *times], lowest, highest, len(times), codes, variances)

    def excess(self, episodes: Episodes) -> np.ndarray:
        """Tells how far each query row lies outside, in standard deviations, `[tasks, rows]`."""
        if not self.inputs:
            return np.zeros(episodes.query.mask.shape)
        known, asked = (np.nan_to_num(rows.x[..., self.inputs]).astype(float) for rows in episodes)
        real = episodes.support.mask[..., None]
        lowest = np.minimum(self.lowest, known.min(1, where=real, initial=np.inf, keepdims=True))
        highest = np.maximum(self.highest, known.max(1, where=real, initial=-np.inf, keepdims=True))
        beyond = asked - np.clip(asked, lowest, highest)
        beyond[~real.any((1, 2)), :, len(self.inputs) - self.spans :] = 0
        return np.linalg.norm(beyond, axis=-1)

    def widened(self, made: Predictive, episodes: Episodes) -> Predictive:
        new_levels = (episodes.query.x[..., self.codes] < 0) @ self.level_variances
        variances = np.square(self.slope * self.excess(episodes))[..., None] + new_levels
        variances = made.variances + variances.reshape(len(variances), 1, -1)
        return dataclasses.replace(made, variances=variances)


def _level_variances(dataset: Dataset, choice: Choice) -> np.ndarray:
    """A prior models new levels, and any other method's calibration has seen the usual share."""
    tasks, likelihood = dataset.tasks, choice.parts[0].method.likelihood
    variances = of_groupings(effect_variances, dataset, np.ones(len(tasks.names), bool), likelihood)
    known = [(pairs.levels[pairs.of_rows] > 0).mean() for pairs in dataset.pairs]
    others = choice.weights[-1] @ [not part.method.is_prior for part in choice.parts]
    return others * np.c_[known] * np.reshape(variances, (-1, len(tasks.targets)))
