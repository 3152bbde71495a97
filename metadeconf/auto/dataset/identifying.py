"""Finds the columns that tell tasks apart, and so let a model recognise a training task."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from metadeconf.auto.dataset.batches import in_batches
from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.relevance import related_columns, task_signatures
from metadeconf.auto.dataset.schema import Schema

# These thresholds and limits are rules of thumb.
# A column identifies tasks if this share of its variance lies between them. The share is low, since
# several such columns together single out a task.
IDENTIFYING = 0.3
# With this share, a column counts as constant within a task.
CONSTANT = 0.999
# The standard errors above chance at which a column is related to the labels within tasks: with a
# separate slope in each task, and with one slope for all.
_SIGNIFICANT, _SIGNIFICANT_SLOPE = 4, 3
# The most inputs, and the most targets or classes, from which task signatures are computed.
_MOST_EXPLAINERS, _MOST_LABELS = 200, 10
# Categories cannot identify a task if, on average, this many tasks share each combination of them.
_TASKS_IN_A_GROUP = 4
# Smaller variances than this are taken for rounding error.
_ROUNDING = 1e-10


@dataclasses.dataclass(frozen=True)
class Identifier:
    """Describes a column that identifies the task.

    Attributes:
        share: The share of its variance that lies between tasks.
        informative: Whether it is also related to the labels, within tasks or across them.
    """

    column: str
    share: float
    informative: bool


@dataclasses.dataclass(frozen=True)
class Identity:
    """Says which input columns identify the task, and which of those are related to the labels.

    Attributes:
        columns: The columns that identify tasks, the strongest first.
        label_share: The share of the labels' variance that lies between tasks.
        input_spreads: Each input's standard deviation within a task, or 1 if it has none.
        input_shares: The share of each input's variance that lies between tasks.
        kept: The columns that `--keep` names.
    """

    columns: Sequence[Identifier] = ()
    label_share: float = 0.0
    input_spreads: Sequence[float] = ()
    input_shares: Sequence[float] = ()
    kept: Sequence[str] = ()

    def idle(self, schema: Schema) -> list[str]:
        """Returns the columns that only identify a task, except those that `--keep` names."""
        unrelated = [column.column for column in self._curable(schema) if not column.informative]
        return [name for name in unrelated if name not in self.kept]

    def shifting(self, schema: Schema) -> list[str]:
        """Returns the informative columns that vary around a different level in each task."""
        columns = self._curable(schema)
        return [
            column.column for column in columns if column.informative and column.share < CONSTANT
        ]

    def _curable(self, schema: Schema) -> list[Identifier]:
        """Returns the identifying columns that a method may drop, shrink or centre.

        Molecules and texts are exempt, since they are what the model is for. So are times that vary
        within a task, which have separate remedies.
        """
        exempt = [schema.smiles, *(column.name for column in schema.encoded)]
        times = [column.name for column in schema.times]
        return [
            identifier
            for identifier in self.columns
            if identifier.column not in exempt
            and (identifier.column not in times or identifier.share > CONSTANT)
        ]


def measure_identity(
    schema: Schema, stored: np.ndarray, episodes: Episodes, ways: int | None
) -> Identity:
    """Measures which columns identify tasks, and whether they are related to the labels.

    `episodes` has one draw of each training task, with standardised labels.
    """
    (width,), batches = schema.row_shape, in_batches(schema, stored, episodes)
    parts = [_task_statistics(*_support_and_query(batch, ways, width)) for batch in batches]
    means, variances, sizes, scores, scored, slopes = map(np.concatenate, zip(*parts, strict=True))
    within = variances.mean(0)
    # The means of small tasks differ even if all tasks are alike.
    between = np.maximum(means.var(0, ddof=1) - (variances / sizes).mean(0), 0)

    def share(places: slice) -> float:
        """Returns the share of these inputs' variance that lies between tasks."""
        total = (between + within)[places].sum()
        return float(between[places].sum() / total) if total > _ROUNDING else 0.0

    def goes_with_labels(places: slice) -> bool:
        """Tests for a relation within tasks: a separate slope in each, or a slight shared one."""
        counts = scored[:, places].sum(1)
        by_task = scores[:, places].sum(1)[counts > 0] / counts[counts > 0]
        # By chance, a score is about χ² with one degree of freedom: mean 1, variance 2.
        has_task_slopes = (by_task - 1).sum() > _SIGNIFICANT * np.sqrt(2 * len(by_task))
        chance = np.sqrt(np.square(slopes[:, places]).sum(0))
        return (
            has_task_slopes
            or (np.abs(slopes[:, places].sum(0)) > _SIGNIFICANT_SLOPE * chance).any()
        )

    places = {name: slice(span.start, span.stop) for name, span in schema.places.items()}
    shares = {name: share(span) for name, span in places.items() if share(span) >= IDENTIFYING}
    doubtful = [name for name in shares if not goes_with_labels(places[name])]
    if doubtful:
        trusted = schema.inputs_of(name for name in places if name not in doubtful)
        signatures = _signatures(schema, stored, episodes, ways, trusted)
        related = related_columns({name: means[:, places[name]] for name in doubtful}, signatures)
        doubtful = [name for name in doubtful if name not in related]
        harmless = _too_coarse(doubtful, schema, stored[episodes.support.x])
        shares = {name: share for name, share in shares.items() if name not in harmless}
    columns = [Identifier(name, share, name not in doubtful) for name, share in shares.items()]
    columns.sort(key=lambda column: -column.share)
    by_input = (between / (between + within + _ROUNDING))[:width].tolist()
    spreads = np.sqrt(np.where(within > _ROUNDING, within, 1)).tolist()
    return Identity(columns, share(slice(width, None)), spreads[:width], by_input)


def _too_coarse(names: list[str], schema: Schema, stored: np.ndarray) -> list[str]:
    """Returns the flags and categories among `names` that are too coarse to identify a task.

    Even together, they leave the tasks in groups of several. `stored` has some rows of each task,
    as `[tasks, rows, values]`.
    """
    categories, kept = {column.name for column in schema.categories}, []
    groups: list[np.ndarray] = []
    for name in names:
        values = stored[..., schema.stored_places(name)[0]]
        medians = np.quantile(values, 0.5, axis=1, method="lower")
        coarse = name in categories or len(np.unique(values)) <= 2
        # A flag that marks one task names it, however few groups it makes.
        shared = np.quantile(np.unique(medians, return_counts=True)[1], 0.25, method="lower") > 2
        few = len(np.unique([*groups, medians], axis=1).T) * _TASKS_IN_A_GROUP <= len(stored)
        if coarse and shared and few:
            kept.append(name)
            groups.append(medians)
    return kept


def _support_and_query(
    batch: Episodes, ways: int | None, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the inputs, labels and mask of each task's support and query rows together.

    Classes are one-hot, and a missing label counts as the task's mean.
    """
    x, y, mask = (np.concatenate(sides, axis=1) for sides in list(zip(*batch, strict=True))[:3])
    y = np.eye(ways)[y] if ways else y
    known = mask[..., None] & ~np.isnan(y)
    level = y.sum(1, where=known, keepdims=True) / np.maximum(known.sum(1, keepdims=True), 1)
    return x[..., :width], np.where(known, y, level), mask


def _signatures(
    schema: Schema, stored: np.ndarray, episodes: Episodes, ways: int | None, inputs: list[int]
) -> np.ndarray:
    """Returns the episodes' `task_signatures`, from a regression on the given `inputs`."""
    parts = []
    for batch in in_batches(schema, stored, episodes):
        x, y, mask = _support_and_query(batch, ways, schema.row_shape[0])
        parts.append((x[..., inputs[:_MOST_EXPLAINERS]], y[..., :_MOST_LABELS], mask))
    return task_signatures(*map(np.concatenate, zip(*parts, strict=True)))


def _task_statistics(x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns six arrays of statistics, each with an entry for every task.

    They are the means and the variances of its inputs and labels; its size n; each input's (n −
    1)·r² with the labels, where r is their correlation; whether that is defined; and each input's
    √(n − 1)·r with the first label.
    """
    values = np.concatenate([x, y], axis=-1, dtype=float)
    real, width = mask[..., None], x.shape[-1]
    sizes = real.sum(1)
    means = (values * real).sum(1) / sizes
    deviations = (values - means[:, None]) * real
    variances = np.square(deviations).sum(1) / (sizes - 1)
    covariances = deviations[..., :width].mT @ deviations[..., width:] / (sizes[..., None] - 1)
    products = variances[:, :width] * variances[:, width:].sum(1, keepdims=True)
    scored = products > _ROUNDING**2
    scaled = covariances * np.sqrt((sizes - 1) / np.where(scored, products, np.inf))[..., None]
    return means, variances, sizes, np.square(scaled).sum(-1), scored, scaled[..., 0]
