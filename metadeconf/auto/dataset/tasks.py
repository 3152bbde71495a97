"""Finds the tasks in a table: given by a column, or made from a pool of classes."""

import abc

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.auto.dataset.draws import RowSampler, Trial, arranged
from metadeconf.auto.dataset.labels import (
    Target,
    holds_classes,
    note_lookalikes,
    number_target,
    read_classes,
    read_numbers,
)
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.dataset.splitting import LEAST_TO_SPLIT, SPLITS, linked_tasks, split_tasks
from metadeconf.auto.io.dates import as_days, holds_dates
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.numbers import as_numbers
from metadeconf.auto.io.table import Table, counted, listed
from metadeconf.auto.io.text import as_codes, as_names
from metadeconf.data.class_tasks import class_sampler
from metadeconf.data.samplers import Sampler
from metadeconf.episodes import Episodes
from metadeconf.errors import require

_SHOTS, _QUERIES = 10, 32
_WAYS, _CLASS_SHOTS, _CLASS_QUERIES = 5, 5, 5
_EPISODES, _CLASS_EPISODES = 512, 200
# Validation runs again and again, so it has fewer.
_MOST_SCORED_TASKS = {"train": 1000, "validation": 1000, "test": 5000}


class Tasks(abc.ABC):
    """
    Attributes:
        labels: Each row's, as the model takes it; its class in the whole pool, for a pool.
        owners: Each row's task or class, as a place in `names`, or -1 if the row is not used.
        places: Each of those names' place in `SPLITS`.
        scored_unit: What `Trial.units` stand for.
    """

    unit: str
    scored_unit: str
    target: Target
    shots: int
    labels: np.ndarray
    owners: np.ndarray
    names: list[str]
    places: np.ndarray

    @abc.abstractmethod
    def sampler(self, split: str) -> Sampler:
        """Its episodes have row numbers for inputs."""

    @abc.abstractmethod
    def trial(self, split: str, key: jax.Array) -> Trial: ...

    def rows_in(self, split: str) -> np.ndarray:
        return (self.owners >= 0) & (self.places[self.owners] == SPLITS.index(split))

    def names_in(self, split: str) -> list[str]:
        return [self.names[place] for place in np.flatnonzero(self.places == SPLITS.index(split))]

    def _keep_large(
        self, table: Table, owners: np.ndarray, names: list[str], shots: int | None, usual: int
    ) -> None:
        """Settles the shots, and leaves out the tasks that have no row beyond them."""
        sizes = np.bincount(owners[owners >= 0], minlength=len(names))
        middle = int(np.median(sizes[sizes > 0])) if sizes.any() else 0
        self.shots = shots or max(min(usual, middle // 2), 1)
        large = sizes > self.shots
        if small := [names[place] for place in np.flatnonzero(~large)]:
            table.notes.append(
                f"{table.name}: {counted(len(small), self.unit)} with under {self.shots + 1} "
                f"usable rows ({sizes[~large].sum():,} in all), not used: {listed(small)}."
            )
        self.names = [names[place] for place in np.flatnonzero(large)]
        self.owners = np.append(np.where(large, large.cumsum() - 1, -1), -1)[owners]

    def _require(self, table: Table, least: int, remedy: str) -> None:
        require(
            len(self.names) >= least,
            f"{table.name} has {counted(len(self.names), self.unit)} of more than "
            f"{counted(self.shots, 'usable row')}, and {least} are needed to hold some out; "
            f"{remedy}. {' '.join(table.notes)}".strip(),
        )


class GivenTasks(Tasks):
    """A column names each row's task."""

    unit = "task"

    def __init__(self, table: Table, settings: Settings, usable: np.ndarray) -> None:
        cells, task_cells = (table.cells(settings.roles[role]) for role in ("target", "task"))
        owners, names = as_codes(as_names(task_cells))
        table.count(task_cells, owners < 0, "with no task, not used")
        note_lookalikes(table, task_cells, names)
        classes = None
        if holds_classes(table, cells, settings.objective):
            values, classes = read_classes(table, cells)
            usable = usable & (values >= 0)
        else:
            values = read_numbers(table, cells)
            usable = usable & ~np.isnan(values)
        self._keep_large(table, np.where(usable, owners, -1), names, settings.shots, _SHOTS)
        self._require(table, LEAST_TO_SPLIT, "give more, lower --shots, or check --task")
        self._linked = self._units(table, settings)
        self.scored_unit = "task" if settings.group is None else "group"
        self.places = split_tasks(self._linked, LEAST_TO_SPLIT // 3, settings.seed)
        name = str(cells.name)
        if classes is None:
            self.target = number_target(name, values[self.rows_in("train")])
            self.labels = self.target.scaled(values)
        else:
            require(len(classes) > 1, f"{name!r} has one class only; choose another --target.")
            check_limit(f"The column {name!r}", "classes", len(classes), "check --target")
            self.target, self.labels = Target(name, len(classes), classes), np.maximum(values, 0)
        times = None if settings.order is None else self._times(table, settings.order)
        self._ordered = times is not None
        self._rows = arranged(self.owners, times, self.shots, settings.seed)

    def sampler(self, split: str) -> RowSampler:
        sizes = np.bincount(self.owners[self._rows])
        kept = self.places == SPLITS.index(split)
        arrays = (self._rows, self.labels, (sizes.cumsum() - sizes)[kept], sizes[kept])
        rows, labels, starts, kept_sizes = map(jnp.asarray, arrays)
        queries = int(min(_QUERIES, sizes.max() - self.shots))
        return RowSampler(rows, labels, starts, kept_sizes, self.shots, queries, self._ordered)

    def trial(self, split: str, key: jax.Array) -> Trial:
        episodes, tasks = self.sampler(split).trial(key, _EPISODES, _MOST_SCORED_TASKS[split])
        return Trial(episodes, tasks, self._linked[self.owners[episodes.query.x]])

    def _units(self, table: Table, settings: Settings) -> np.ndarray:
        if settings.group is None:
            return np.arange(len(self.names))
        cells, used = table.cells(settings.group), self.owners >= 0
        groups, _ = as_codes(as_names(cells).str.lower())
        table.count(cells, used & (groups < 0), "with no group, which link their task to no other")
        return linked_tasks(self.owners[used], groups[used])

    def _times(self, table: Table, name: str) -> np.ndarray:
        cells = table.cells(name)
        times = (as_days if holds_dates(cells) else as_numbers)(table, cells).values
        advice = "--order needs a number or a date, such as 2024-01-31, in every row"
        table.refuse(cells, np.isnan(times) & (self.owners >= 0), advice)
        return times


class ClassPool(Tasks):
    """Whole classes are held out, and a task is a few classes with their labels dealt anew."""

    unit = scored_unit = "class"

    def __init__(self, table: Table, settings: Settings, usable: np.ndarray) -> None:
        cells = table.cells(settings.roles["target"])
        require(
            table.folder or holds_classes(table, cells, settings.objective),
            f"{cells.name!r} holds numbers, so name the column of tasks with --task. If they "
            "stand for classes, give --objective=classification.",
        )
        codes, names = read_classes(table, cells)
        self._keep_large(table, np.where(usable, codes, -1), names, settings.shots, _CLASS_SHOTS)
        self._ways = settings.ways or max(min(_WAYS, len(self.names) // 4), 2)
        remedy = "give more, or lower --shots or --ways. If a column names the tasks, give --task"
        self._require(table, len(SPLITS) * self._ways, remedy)
        check_limit("A task", "support rows", self._ways * self.shots, "lower --shots or --ways")
        self.places = split_tasks(np.arange(len(self.names)), self._ways, settings.seed)
        self.target, self.labels = Target(str(cells.name), self._ways), self.owners

    def sampler(self, split: str) -> Sampler:
        spare = np.bincount(self.owners[self.owners >= 0]).min() - self.shots
        return class_sampler(
            np.arange(len(self.owners)),
            self.owners,
            ways=self._ways,
            shots=self.shots,
            queries=int(min(_CLASS_QUERIES, spare)),
            among=self.rows_in(split),
        )

    def trial(self, split: str, key: jax.Array) -> Trial:
        drawn = jax.device_get(self.sampler(split).sample(key, _CLASS_EPISODES))
        whole = (rows._replace(mask=np.ones(rows.y.shape, bool)) for rows in drawn)
        return Trial(Episodes._make(whole), _CLASS_EPISODES, self.owners[drawn.query.x])
