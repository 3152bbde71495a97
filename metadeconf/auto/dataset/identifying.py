"""Finds the columns that tell tasks apart, and so let a model recognise a training task."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from metadeconf.auto.dataset.batches import in_batches
from metadeconf.auto.dataset.schema import Schema
from metadeconf.episodes import Episodes

# Several columns with this share of their variance between tasks name a task well.
IDENTIFYING = 0.3
# Standard errors above chance, for a column's relation to the labels within tasks.
_SIGNIFICANT = 4
_ROUNDING = 1e-10


@dataclasses.dataclass(frozen=True)
class Identifier:
    """
    Attributes:
        share: Of its variance, the part that lies between tasks.
        informative: Whether it also goes with the labels within a task.
    """

    column: str
    share: float
    informative: bool


@dataclasses.dataclass(frozen=True)
class Identity:
    """
    Attributes:
        columns: Those that identify tasks, the strongest first.
        label_share: The share of the labels' variance that lies between tasks.
        input_spreads, label_spread: Standard deviations within a task.
    """

    columns: Sequence[Identifier] = ()
    label_share: float = 0.0
    input_spreads: Sequence[float] = ()
    label_spread: float = 1.0

    def inputs(self, schema: Schema, informative: bool) -> list[int]:
        """Those of one kind. A fingerprint is what a model is for, so no cure touches it."""
        names = (some.column for some in self.columns if some.informative == informative)
        return sorted(
            place for name in names if name != schema.smiles for place in schema.places[name]
        )


def measure_identity(
    schema: Schema, stored: np.ndarray, episodes: Episodes, ways: int | None
) -> Identity:
    """`episodes` has one draw of each training task."""
    parts = [
        [part[:real] for part in _task_statistics(batch, ways)]
        for batch, real in in_batches(schema, stored, episodes)
    ]
    means, variances, sizes, scores, scored = map(np.concatenate, zip(*parts, strict=True))
    within = variances.mean(0)
    # The means of small tasks differ even if all tasks are alike.
    between = np.maximum(means.var(0, ddof=1) - (variances / sizes).mean(0), 0)
    (width,) = schema.row_shape

    def share(places: slice) -> float:
        total = (between + within)[places].sum()
        return float(between[places].sum() / total) if total > _ROUNDING else 0.0

    columns = []
    for name, inputs in schema.places.items():
        places = slice(inputs.start, inputs.stop)
        counts = scored[:, places].sum(1)
        by_task = scores[:, places].sum(1)[counts > 0] / counts[counts > 0]
        # By chance, a score is about χ² with one degree of freedom: mean 1, variance 2.
        informative = (by_task - 1).sum() > _SIGNIFICANT * np.sqrt(2 * len(by_task))
        if share(places) >= IDENTIFYING:
            columns.append(Identifier(name, share(places), bool(informative)))
    columns.sort(key=lambda column: -column.share)
    spreads = np.sqrt(np.where(within > _ROUNDING, within, 1))
    return Identity(
        columns, share(slice(width, None)), spreads[:width].tolist(), float(spreads[-1])
    )


def _task_statistics(batch: Episodes, ways: int | None) -> tuple[np.ndarray, ...]:
    """For each task: the means and variances of its inputs and labels, its size, each input's
    (size − 1)·r² with the labels, and whether that is defined."""
    x, y, mask = (np.concatenate(sides, axis=1) for sides in list(zip(*batch, strict=True))[:3])
    values = np.concatenate([x, np.eye(ways)[y] if ways else y], axis=-1, dtype=float)
    real, width = mask[..., None], x.shape[-1]
    sizes = real.sum(1)
    means = (values * real).sum(1) / sizes
    deviations = (values - means[:, None]) * real
    variances = np.square(deviations).sum(1) / (sizes - 1)
    covariances = deviations[..., :width].mT @ deviations[..., width:] / (sizes[..., None] - 1)
    products = variances[:, :width] * variances[:, width:].sum(1, keepdims=True)
    scored = products > _ROUNDING**2
    r2 = np.square(covariances).sum(-1) / np.where(scored, products, np.inf)
    return means, variances, sizes, (sizes - 1) * r2, scored
