"""Finds a table's tasks, splits them, and draws episodes from them.

Either a column names each row's task (`GivenTasks`), or N-way tasks are sampled from the classes
(`ClassPool`).
"""

import abc
import copy
import dataclasses
import functools
import math
from typing import Self

import jax
import numpy as np

from metadeconf.auto.dataset.batches import rows_by_task
from metadeconf.auto.dataset.draws import RowSampler
from metadeconf.auto.dataset.episodes import Answers, Episodes, Rows
from metadeconf.auto.dataset.label_marks import read_weights, with_marks
from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.names import note_lookalikes
from metadeconf.auto.dataset.notation import Notation, infer_notation, ordered_notation
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.dataset.splitting import (
    LEAST_TO_SPLIT,
    SPLITS,
    deal_folds,
    linked_tasks,
    split_tasks,
)
from metadeconf.auto.dataset.target_kinds import infer_labels, refuse_unread_amounts
from metadeconf.auto.dataset.task_names import in_real_tasks, read_groups, read_tasks
from metadeconf.auto.dataset.times import read_days
from metadeconf.auto.dataset.totals import summary_rows
from metadeconf.auto.io.dates import holds_dates
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.table import Table
from metadeconf.base.errors import require
from metadeconf.base.phrases import counted, listed
from metadeconf.data.class_tasks import class_sampler
from metadeconf.data.ragged import RaggedRows, sorted_rows
from metadeconf.data.samplers import Sampler

# The default support rows, and the most query rows, in an episode. Both are rules of thumb.
_SHOTS, _QUERIES = 10, 32
# The same for each class of a pool, whose default is the customary 5-way 5-shot episode.
_WAYS, _CLASS_SHOTS, _CLASS_QUERIES = 5, 5, 5
# The fewest episodes in a scoring set: round numbers that trade noise against time. An ordered task
# is scored on only one support set, so fewer are needed.
_EPISODES, _ORDERED_EPISODES, _CLASS_EPISODES = 256, 128, 200
# In training, this share of ordered support sets starts at a random row. It is a rule of thumb.
_LATE_SHARE = 0.5
# Each fold's training lacks one row in this many, for the audit. A tenth costs training little.
_WITHHELD_PERIOD = 10


class Tasks(abc.ABC):
    """Holds a table's labels, its tasks and their splits, and draws episodes from them.

    In a `ClassPool`, classes take the place of tasks in these attributes. An argument called
    `among` is a boolean mask over `names`, which selects the tasks or classes to use.

    Attributes:
        unit: What `names` are the names of, "task" or "class", for messages.
        scored_unit: What `ScoringSet.units` stand for: "task", "group" or "class".
        shots: The support rows in an episode; for a pool, those of each class.
        answers: Each row's label; for a pool, its class in the whole pool.
        owners: Each row's task, as an index in `names`, or -1 if the row is not used.
        units: For each task, a number that it shares with the tasks in its group.
        places, folds: Each task's index in `SPLITS`, and its fold as `deal_folds` gives it.
        rows: The used rows, each task's together, in the order of any times or else shuffled.
        times, time_notation: Each row's value of any `--order` column, and how it is written.
        usual_weight: The mean of any `--weight` column, by which the weights have been divided.
    """

    unit: str
    scored_unit: str
    targets: list[Target]
    shots: int
    answers: Answers
    owners: np.ndarray
    names: list[str]
    units: np.ndarray
    places: np.ndarray
    folds: np.ndarray
    rows: np.ndarray
    times: np.ndarray | None = None
    time_notation = Notation()
    usual_weight = 1.0

    @abc.abstractmethod
    def draw(self, among: np.ndarray, key: jax.Array, count: int) -> Episodes:
        """Draws training episodes, as NumPy arrays that have row numbers for inputs."""

    @abc.abstractmethod
    def scoring_set(self, among: np.ndarray, key: jax.Array, most_tasks: int) -> ScoringSet:
        """Draws episodes for scoring: each task equally often, and as a new task would be met."""

    @property
    def ways(self) -> int | None:
        return self.targets[0].ways

    def in_split(self, split: str) -> np.ndarray:
        return self.places == SPLITS.index(split)

    def rows_in(self, among: np.ndarray) -> np.ndarray:
        """Marks the table's rows that belong to the selected tasks."""
        return (self.owners >= 0) & among[self.owners]

    def rows_of_each(self, among: np.ndarray) -> list[np.ndarray]:
        """Returns the row numbers of each selected task."""
        return list(rows_by_task(np.where(self.rows_in(among), self.owners, -1)).values())

    def names_in(self, split: str) -> list[str]:
        return [self.names[place] for place in np.flatnonzero(self.in_split(split))]

    @functools.cached_property
    def withheld(self) -> np.ndarray:
        """Returns for each row the fold whose model is not trained on it, or -1.

        These are unseen rows of seen tasks, on which the audit can distinguish a model that
        recognises a task from one that remembers rows. A task never loses its first support set or
        its only query row.
        """
        random, owners = np.random.RandomState(0), self.owners[self.rows]
        sizes = np.bincount(owners)
        is_spare = np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners] >= self.shots
        spare = self.rows[is_spare & (sizes[owners] > self.shots + 1)]
        spare = spare[np.lexsort((random.random_sample(len(spare)), self.owners[spare]))]
        folds = np.full(len(self.owners), -1)
        folds[spare] = np.arange(len(spare)) % _WITHHELD_PERIOD
        return np.where(folds <= self.folds.max(), folds, -1)

    def without_rows(self, hidden: np.ndarray) -> Self:
        """Returns the same tasks, in which the marked rows are not used."""
        other = copy.copy(self)
        other.owners, other.rows = np.where(hidden, -1, self.owners), self.rows[~hidden[self.rows]]
        return other

    def _keep_large_tasks(
        self,
        table: Table,
        owners: np.ndarray,
        names: list[str],
        shots: int | None,
        default_shots: int,
    ) -> None:
        """Sets `shots`, `names` and `owners`, leaving out tasks too small to have a query row.

        If `shots` is None, it is `default_shots`, or half the median task's size if that is less.
        """
        sizes = np.bincount(owners[owners >= 0], minlength=len(names))
        median_size = int(np.median(sizes[sizes > 0])) if sizes.any() else 0
        self.shots = shots or max(min(default_shots, median_size // 2), 1)
        large = sizes > self.shots
        if small := [names[place] for place in np.flatnonzero(~large)]:
            table.notes.append(
                f"{table.name}: {counted(len(small), self.unit)} with under {self.shots + 1} "
                f"usable rows ({sizes[~large].sum():,} in all), not used: {listed(small)}."
            )
        self.names = [names[place] for place in np.flatnonzero(large)]
        self.owners = np.append(np.where(large, large.cumsum() - 1, -1), -1)[owners]

    def _require_enough(self, table: Table, least: int, remedy: str) -> None:
        """Refuses a table with fewer than `least` tasks."""
        require(
            len(self.names) >= least,
            f"{table.name} has {counted(len(self.names), self.unit)} of more than "
            f"{counted(self.shots, 'usable row')}, and {least} are needed to hold some out; "
            f"{remedy}. {' '.join(table.notes)}".strip(),
        )


class GivenTasks(Tasks):
    """Holds tasks that the table defines, with one or more columns that name each row's task."""

    unit = "task"

    def __init__(self, table: Table, settings: Settings, usable: np.ndarray) -> None:
        owners, names = read_tasks(table, settings.roles["task"])
        note_lookalikes(table, settings.roles["task"], names)
        targets, owned = settings.targets(table.has), in_real_tasks(owners)
        objective = "regression" if settings.asks_for_numbers else settings.objective
        columns = [
            infer_labels(table, name, objective, owned, len(targets) == 1) for name in targets
        ]
        usable = usable & np.any([column.known for column in columns], axis=0)
        if columns[0].classes is None:
            usable &= ~summary_rows(table, owners, columns[0].values)
        elif settings.objective is None:
            refuse_unread_amounts(table, columns[0])
        weights = None
        if settings.weight:
            weights = read_weights(table, settings.weight, usable & owned)
            usable &= weights > 0
        self._keep_large_tasks(table, np.where(usable, owners, -1), names, settings.shots, _SHOTS)
        self._require_enough(table, LEAST_TO_SPLIT, "give more, lower --shots, or check --task")
        check_limit("A task", "support rows", len(columns) * self.shots, "lower --shots")
        self.units = self._units(table, settings)
        self.scored_unit = "task" if settings.group is None else "group"
        self.places = split_tasks(self.units, LEAST_TO_SPLIT // 3, settings.seed)
        self.folds = deal_folds(self.units, self.places, 1, settings.seed)
        self.targets = [column.target(self.rows_in(self.folds >= 0)) for column in columns]
        if weights is not None:
            self.usual_weight = float(weights[self.rows_in(self.folds >= 0)].mean())
            weights = weights / self.usual_weight
        if self.ways:
            self.answers = Answers(np.maximum(columns[0].values, 0), None, weights)
        else:
            y = np.stack([column.values for column in columns], axis=1)
            sides = np.stack([column.sides for column in columns], axis=1)  # type: ignore[misc]
            marked = with_marks(table, settings.bound, sides, self.owners >= 0)
            self.answers = Answers(y, marked, weights)
        self.times = None if settings.order is None else self._times(table, settings.order)
        self.rows = sorted_rows(self.owners, self.times, len(table), settings.seed)
        self.scored_episodes = _EPISODES if self.times is None else _ORDERED_EPISODES

    def draw(self, among: np.ndarray, key: jax.Array, count: int) -> Episodes:
        return self._episodes(self.sampler, key, np.resize(_shuffled(among), count))

    def scoring_set(self, among: np.ndarray, key: jax.Array, most_tasks: int) -> ScoringSet:
        tasks = _shuffled(among)[:most_tasks]
        repeated = np.tile(tasks, math.ceil(self.scored_episodes / len(tasks)))
        episodes = self._episodes(self.sampler.replace(late_share=np.float32(0)), key, repeated)
        return ScoringSet(episodes, len(tasks), self.units[self.owners[episodes.query.x]])

    def whole_tasks(self, among: np.ndarray, most_rows: int) -> Episodes:
        """Returns episodes in which every row of the selected tasks is a query row once.

        A large task gives several episodes, which all have its first support set. Beyond about
        `most_rows` rows, whole tasks are left out.
        """
        sizes = np.bincount(self.owners[self.rows])
        tasks = _shuffled(among)
        starts, pieces = sizes.cumsum() - sizes, []
        for task in tasks[sizes[tasks].cumsum() - sizes[tasks] < most_rows]:
            rows = self.rows[starts[task] : starts[task] + sizes[task]][:most_rows]
            cuts = range(_QUERIES, len(rows), _QUERIES)
            pieces += [(rows[: self.shots], piece) for piece in np.split(rows, cuts)]
        support, query = zip(*pieces, strict=True)
        return Episodes(
            self.answers.padded(support, self.shots), self.answers.padded(query, _QUERIES)
        )

    def without_rows(self, hidden: np.ndarray) -> Self:
        other = super().without_rows(hidden)
        # The shapes are kept, so that the program that draws episodes is compiled once.
        rows, sizes = np.resize(other.rows, len(self.rows)), np.bincount(other.owners[other.rows])
        other.sampler = self.sampler.replace(members=RaggedRows.of(rows, sizes))
        return other

    def as_amounts(self) -> "GivenTasks":
        """Returns a copy in which numbered classes, such as ratings, are regression labels."""
        other, (target,) = copy.copy(self), self.targets
        y = np.where(self.owners >= 0, target.on_scale(self.answers.y), np.nan)
        other.answers = self.answers._replace(y=y[:, None])
        other.targets = [dataclasses.replace(target, ways=None, classes=None, values=None)]
        return other

    @functools.cached_property
    def sampler(self) -> RowSampler:
        sizes = np.bincount(self.owners[self.rows])
        queries, ordered = int(min(_QUERIES, sizes.max() - self.shots)), self.times is not None
        members = RaggedRows.of(self.rows, sizes)
        return RowSampler(members, np.float32(_LATE_SHARE), self.shots, queries, ordered)

    def _episodes(self, sampler: RowSampler, key: jax.Array, tasks: np.ndarray) -> Episodes:
        """Draws one episode of each of `tasks`, and looks up its labels."""
        rows, mask = (np.split(part, [self.shots], axis=1) for part in sampler.of_tasks(key, tasks))
        return Episodes._make(map(self.answers.at, rows, mask))

    def _units(self, table: Table, settings: Settings) -> np.ndarray:
        """Numbers the tasks so that those linked by `--group` share a number."""
        if settings.group is None:
            return np.arange(len(self.names))
        groups, used = read_groups(table, settings.group, settings.roles["task"]), self.owners >= 0
        return linked_tasks(self.owners[used], groups[used])

    def _times(self, table: Table, name: str) -> np.ndarray:
        """Reads the `--order` column as numbers, and records its notation."""
        cells = table.cells(name)
        if order := ordered_notation(cells):
            self.time_notation, times = order, order.read(table, cells).values
        elif holds_dates(table, cells):
            times = read_days(table, cells).values
        elif found := infer_notation(table, cells):
            self.time_notation, (times, *_) = found
        else:
            times = self.time_notation.read(table, cells).values
        advice = "--order needs a number or a date in every row; a date may need --date-format"
        table.refuse(cells, np.isnan(times) & (self.owners >= 0), advice)
        return times


class ClassPool(Tasks):
    """Samples N-way tasks from a table's classes, for data with no task column.

    Whole classes are held out. Each task is a few classes, whose labels are assigned anew.
    """

    unit = scored_unit = "class"

    def __init__(self, table: Table, settings: Settings, usable: np.ndarray) -> None:
        cells, *others = map(table.cells, settings.targets(table.has))
        require(not others, "Several targets need a --task column.")
        objective = "classification" if table.folder else settings.objective
        labels = infer_labels(table, str(cells.name), objective, np.ones(len(table), bool))
        require(
            labels.classes is not None,
            f"{cells.name!r} holds numbers, so name the column of tasks with --task. If they "
            "stand for classes, give --objective=classification.",
        )
        codes, names = labels.values, labels.classes or []
        self._keep_large_tasks(
            table, np.where(usable, codes, -1), names, settings.shots, _CLASS_SHOTS
        )
        self._ways = settings.ways or max(min(_WAYS, len(self.names) // 4), 2)
        remedy = "give more, or lower --shots or --ways. If a column names the tasks, give --task"
        self._require_enough(table, len(SPLITS) * self._ways, remedy)
        check_limit("A task", "support rows", self._ways * self.shots, "lower --shots or --ways")
        self.units, self.rows = np.arange(len(self.names)), sorted_rows(self.owners)
        self.places = split_tasks(self.units, self._ways, settings.seed)
        self.folds = deal_folds(self.units, self.places, self._ways, settings.seed)
        self.targets, self.answers = [Target(str(cells.name), self._ways)], Answers(self.owners)

    def draw(self, among: np.ndarray, key: jax.Array, count: int) -> Episodes:
        # All batches have one size, so that the sampler is compiled once for these classes.
        sampler, keys = self._of_classes(among), [key]
        keys += [
            jax.random.fold_in(key, start)
            for start in range(_CLASS_EPISODES, count, _CLASS_EPISODES)
        ]
        batches = [sampler.sample(batch_key, _CLASS_EPISODES) for batch_key in keys]
        drawn = jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *batches)
        return Episodes._make(Rows(x, y, np.ones(y.shape, bool)) for x, y, *_ in drawn)

    def scoring_set(self, among: np.ndarray, key: jax.Array, most_tasks: int) -> ScoringSet:
        episodes = self.draw(among, key, _CLASS_EPISODES)
        return ScoringSet(episodes, _CLASS_EPISODES, self.owners[episodes.query.x])

    def _of_classes(self, among: np.ndarray) -> Sampler:
        """Returns a sampler of tasks from the selected classes, with row numbers for inputs."""
        spare = np.bincount(self.owners[self.owners >= 0]).min() - self.shots
        return class_sampler(
            np.arange(len(self.owners)),
            self.owners,
            ways=self._ways,
            shots=self.shots,
            queries=int(min(_CLASS_QUERIES, spare)),
            among=self.rows_in(among),
        )


def _shuffled(among: np.ndarray) -> np.ndarray:
    """Returns the indices that a mask selects, in a fixed random order."""
    return np.flatnonzero(among)[np.random.default_rng(0).permutation(among.sum())]
