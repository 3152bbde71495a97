"""Turns a task's rows into the inputs and labels that one method reads.

The same code serves training and prediction, and works on NumPy and on JAX arrays. The cures that
only change the data, which `cures` plans, act here.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.predictors.base import Predictor
from metadeconf.base.codec import Stored
from metadeconf.gp.arrays import middle_values, namespace
from metadeconf.gp.distributions import Distribution, Predictive
from metadeconf.gp.likelihoods import Likelihood, Normal

# The metadata of a field that JAX compiles into its program.
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Inputs(Stored):
    """Selects and scales a table's inputs, and prepends the estimated effects of its groupings.

    A grouping is a column of categories with an effect for each level, such as the film in a table
    of viewers' ratings. Most settings are arrays, so that methods which differ only in them share
    their compiled programs.

    Attributes:
        kept: The indices of the inputs to keep.
        factors: For each kept input, the factor that it is multiplied by.
        centred: For each kept input, 1 if the support set's mean is subtracted first.
        relative: For each kept input, 1 if it is measured from the support set. Such an input is
            zeroed in a task that has no support rows.
        effects: For each grouping, its table from `effect_tables`.
        first_code: Where the groupings' codes start among the unprepared inputs.
        levels: For each grouping, how many rows of its table serve new tasks.
    """

    kept: Any
    factors: Any
    centred: Any
    relative: Any
    effects: list[Any]
    first_code: int = dataclasses.field(metadata=_STATIC)
    levels: tuple[int, ...] = dataclasses.field(metadata=_STATIC)

    @property
    def width(self) -> int:
        return len(self.kept) + sum(table.shape[1] for table in self.effects)

    def for_new_tasks(self) -> Self:
        """Returns a copy for storing, without the effects that only training rows look up.

        Each of those says something about a training task.
        """
        tables = [table[:count] for table, count in zip(self.effects, self.levels, strict=True)]
        return dataclasses.replace(self, effects=tables)

    def codes(self, x: Any) -> Any:
        """Returns each row's code in each grouping, from unprepared inputs."""
        return x[..., self.first_code : self.first_code + len(self.effects)]

    def apply(self, episodes: Episodes) -> list[Any]:
        """Returns the inputs of the support rows, and those of the queries."""
        xp, mask = namespace(episodes.support.x), episodes.support.mask
        halves = [
            rows.x.take(self.kept, axis=-1) if len(self.kept) < rows.x.shape[-1] else rows.x
            for rows in episodes
        ]
        # Scaling is skipped where it would change nothing, since it is slow on wide tables.
        if xp is not np or (self.factors * (1 - self.relative) != 1).any():
            centre = self.centred * row_mean(halves[0], mask[..., None])
            factors = self.factors * (1 - self.relative * ~mask.any(1)[:, None, None])
            halves = [(x - centre) * factors for x in halves]
        if not self.effects:
            return halves
        codes = (xp.maximum(self.codes(rows.x), 0).astype(int) for rows in episodes)
        return [
            xp.concatenate(
                [*(table[row_codes[..., at]] for at, table in enumerate(self.effects)), x], -1
            )
            for row_codes, x in zip(codes, halves, strict=True)
        ]


class RatingReader(Stored):
    """The base class of a stored part that maps the classes of a rating to their numbers."""

    def with_ratings(self, target: Target) -> "RatingReader":
        """Returns a copy with the ratings of `target`, which may have some that training lacked."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Preparation(RatingReader):
    """Prepares episodes for one method.

    Several targets become one: each row is repeated for each target, with one-hot inputs that name
    the target. A predictor can then learn how they correlate, and a row may lack some labels.

    A prepared row has, in this order, the `context`, the `inputs`, the `indicators` and the
    `hidden` columns.

    Attributes:
        inputs: None for images, which pass as they are.
        centred: 1 if latent labels are measured from the support set's mean, and otherwise 0.
        ratings: For an ordered method, the number that each class stands for.
        likelihood: The likelihood of numeric labels, or None for classes.
        ways: How many classes the predictor tells apart, or None if it predicts numbers.
        targets: The number of numeric targets.
        for_prior: Whether the predictor is a task prior. It then also gets a summary of the support
            set and the `hidden` columns, and its labels keep their units unless they are `Normal`.
        bounded: Whether the last hidden column says which labels are bounds.
    """

    inputs: Inputs | None
    centred: Any
    ratings: Any
    likelihood: Likelihood | None = dataclasses.field(metadata=_STATIC)
    ways: int | None = dataclasses.field(metadata=_STATIC)
    targets: int = dataclasses.field(metadata=_STATIC)
    for_prior: bool = dataclasses.field(metadata=_STATIC)
    bounded: bool = dataclasses.field(metadata=_STATIC)

    @property
    def prepared_likelihood(self) -> Likelihood | None:
        """The likelihood of the prepared labels, or None for classes.

        It is the standard normal, unless a task prior reads the labels in their original units.
        Normal labels are standardised even for a prior, so that float32 keeps their digits.
        """
        keeps_units = self.for_prior and not isinstance(self.likelihood, Normal)
        return self.likelihood and (self.likelihood if keeps_units else Normal())

    @property
    def context(self) -> int:
        """The number of leading inputs that summarise the support set. Only a prior has any."""
        return self.for_prior * (2 if self.ways else 4)

    @property
    def indicators(self) -> range:
        """The indices of the one-hot inputs that name a row's target. One target needs none."""
        start = self.context + (self.inputs.width if self.inputs else 0)
        return range(start, start + self.targets * (self.targets > 1))

    @property
    def hidden(self) -> dict[str, range]:
        """The indices of the columns that a prior reads and its network does not, by their role.

        "groups" holds the groupings' codes, "mean" an offset to the prior's mean that `Boosted`
        fills in, and "bound" the side on which a label is censored.
        """
        if not (self.for_prior and self.inputs):
            return {}
        sizes = {"groups": len(self.inputs.effects), "mean": self.ways or 1, "bound": self.bounded}
        ends = self.indicators.stop + np.cumsum(list(sizes.values()))
        return {role: range(end - sizes[role], end) for role, end in zip(sizes, ends, strict=True)}

    def places_of(self, inputs: Collection[int]) -> list[int]:
        """Maps indices of the schema's inputs to prepared ones, and skips any that are dropped."""
        assert self.inputs
        start = self.indicators.start - len(self.inputs.kept)
        return (start + np.flatnonzero(np.isin(self.inputs.kept, list(inputs)))).tolist()

    def with_ratings(self, target: Target) -> "Preparation":
        ratings = None if self.ratings is None else np.array(target.values)
        return dataclasses.replace(self, ratings=ratings)

    def apply(self, episodes: Episodes) -> Episodes:
        """Prepares episodes, by `encoded` and then `arranged`."""
        return self.arranged(self.encoded(episodes))

    def encoded(self, episodes: Episodes) -> Episodes:
        """Puts each label on the predictor's scale. This first step runs in NumPy."""
        if self.ways:  # A rating that training did not have is no class.
            return Episodes._make(
                rows._replace(
                    y=np.minimum(rows.y, self.ways - 1), mask=rows.mask & (rows.y < self.ways)
                )
                for rows in episodes
            )
        return Episodes._make(rows._replace(y=self._encoded_labels(rows.y)) for rows in episodes)

    def arranged(self, episodes: Episodes) -> Episodes:
        """Builds the prepared rows from encoded episodes.

        This second step depends on the support set, and can run under `jax.jit`.
        """
        halves = list(episodes)
        if self.inputs:
            prepared = self.inputs.apply(episodes)
            halves = [rows._replace(x=x) for rows, x in zip(episodes, prepared, strict=True)]
        if not self.ways:
            level = self.level(episodes.support)
            halves = [one_target_per_row(rows._replace(y=rows.y - level)) for rows in halves]
        if self.hidden:
            context = self._context(halves[0])
            halves = [
                self._for_prior(*pair, context) for pair in zip(halves, episodes, strict=True)
            ]
        return Episodes._make(halves)

    def level(self, support: Rows) -> Any:
        """Returns the support mean `[tasks, 1, targets]` that centring subtracts, or zeros."""
        xp = namespace(support.y)
        return self.centred * row_mean(support.y, support.mask[..., None] & ~xp.isnan(support.y))

    def _encoded_labels(self, y: np.ndarray) -> np.ndarray:
        """Maps labels or ratings to latent values, unless a prior reads them as they are."""
        assert self.likelihood
        y = y if self.ratings is None else self.ratings[y][..., None]
        return y if self.prepared_likelihood is self.likelihood else self.likelihood.link(y)

    def _context(self, support: Rows) -> Any:
        """Summarises each target's support labels, as `[tasks, targets, context]`.

        Two inputs describe their count. For numbers, two more give their level and spread, which
        are measured around the median so that one outlier does not matter.
        """
        xp = namespace(support.x)
        mask = support.mask.reshape(len(support.mask), -1, self.targets).mT
        sizes = mask.sum(-1, keepdims=True)
        parts = [sizes == 0, 1 / (1 + sizes)]
        if likelihood := self.prepared_likelihood:
            latent = likelihood.link(support.y[..., 0]).reshape(len(mask), -1, self.targets).mT
            middle = xp.clip(0.0, *middle_values(latent, mask))
            deviations = xp.clip(latent - middle, -2, 2)
            level = middle + row_mean(deviations.mT, mask.mT).mT
            spread = row_mean(xp.abs(deviations).mT, mask.mT).mT
            parts += [xp.clip(level, -4, 4), (sizes > 1) * xp.log(spread + 0.02) / 2]
        return xp.concatenate(parts, axis=-1, dtype=support.x.dtype)

    def _for_prior(self, rows: Rows, unprepared: Rows, context: Any) -> Rows:
        """Puts the `context` before each row's inputs, and the `hidden` columns after them."""
        assert self.inputs
        xp, x = namespace(rows.x), rows.x
        zeros = xp.zeros((*x.shape[:2], self.ways or 1), x.dtype)
        parts = [
            xp.tile(context, (1, unprepared.x.shape[1], 1)),
            x,
            xp.repeat(self.inputs.codes(unprepared.x), self.targets, 1),
            zeros,
            *[zeros if rows.sides is None else rows.sides] * self.bounded,
        ]
        return rows._replace(x=xp.concatenate(parts, axis=-1, dtype=x.dtype))


@dataclasses.dataclass(frozen=True)
class Prepared(Predictor):
    """Wraps a predictor: prepares its episodes, and maps its result back to the labels' scale."""

    preparation: Preparation
    predictor: Predictor

    def predict(self, episodes: Episodes) -> Distribution:
        preparation, encoded = self.preparation, self.preparation.encoded(episodes)
        distribution = self.predictor.predict(preparation.arranged(encoded))
        if not (isinstance(distribution, Predictive) and preparation.likelihood):
            return distribution
        level = np.tile(preparation.level(encoded.support), episodes.query.x.shape[1])
        return dataclasses.replace(distribution.moved(level), likelihood=preparation.likelihood)

    def with_ways(self, ways: int) -> "Prepared":
        preparation = dataclasses.replace(self.preparation, ways=ways)
        return Prepared(preparation, self.predictor.with_ways(ways))


def one_target_per_row(rows: Rows) -> Rows:
    """Repeats each row for each target. If there are several, one-hot inputs name the target."""
    xp, count, (x, y, mask, sides, weights) = namespace(rows.y), rows.y.shape[-1], rows
    if count > 1:
        indicators = xp.tile(xp.eye(count, dtype=x.dtype), (*x.shape[:2], 1))
        x = xp.concatenate([xp.repeat(x, count, 1), indicators.reshape(len(x), -1, count)], axis=-1)
    return Rows(
        x,
        xp.nan_to_num(y).reshape(len(y), -1, 1),
        (mask[..., None] & ~xp.isnan(y)).reshape(len(y), -1),
        None if sides is None else sides.reshape(len(y), -1, 1),
        None if weights is None else xp.repeat(weights, count, 1),
    )


def one_target(episodes: Episodes, target: int, count: int) -> Episodes:
    """Selects one of `count` targets from prepared episodes, and drops the one-hot indicators."""
    halves: list[Rows] = [rows.map(lambda field: field[:, target::count]) for rows in episodes]
    return Episodes._make(rows._replace(x=rows.x[..., :-count]) for rows in halves)


def row_mean(values: Any, mask: Any) -> Any:
    """Returns the masked mean over the rows (axis 1, which is kept), or 0 if all are masked out."""
    xp = namespace(values)
    count = xp.maximum(mask.sum(1, keepdims=True), 1).astype(values.dtype)
    return xp.where(mask, values, 0).sum(1, keepdims=True) / count
