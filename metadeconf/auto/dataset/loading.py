"""Reads all that the methods share: the inputs, the tasks and the episodes that score them."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.auto.dataset.batches import in_batches, joined
from metadeconf.auto.dataset.draws import Trial
from metadeconf.auto.dataset.features import Column, recognise
from metadeconf.auto.dataset.identifying import Identity, measure_identity
from metadeconf.auto.dataset.schema import Schema, infer_schema, read_molecules
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.dataset.splitting import SPLITS
from metadeconf.auto.dataset.tasks import ClassPool, GivenTasks, Tasks
from metadeconf.auto.dataset.times import time_column
from metadeconf.auto.io.dates import holds_dates
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.pictures import CLASS
from metadeconf.auto.io.reading import Source, open_table
from metadeconf.auto.io.table import Table
from metadeconf.episodes import Episodes
from metadeconf.errors import require

# Validation runs again and again, so it has fewer.
_MOST_SCORED_TASKS = {"train": 1000, "validation": 1000, "test": 5000}
_TRAINING_KEYS = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """
    Attributes:
        stored: A row for each row of the table, used or not.
        trials, fold_trials: The episodes that score each split, and each fold.
    """

    schema: Schema
    stored: np.ndarray
    tasks: Tasks
    task_column: str | None
    trials: dict[str, Trial]
    fold_trials: list[Trial]
    identity: Identity
    notes: list[str]
    seed: int
    _shared: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def stored_on_device(self) -> jax.Array:
        return jnp.asarray(self.stored)

    def shared(self, name: Hashable, compute: Callable[[], Any]) -> Any:
        """Computes something once for all the methods and threads that ask for it by this name."""
        lock, results = self._shared.setdefault(name, (threading.Lock(), []))
        with lock:
            if not results:
                results.append(compute())
        return results[0]

    def key(self, seed: int) -> jax.Array:
        """A key for training, which no trial has."""
        return jax.random.fold_in(jax.random.key(self.seed), _TRAINING_KEYS + seed)

    def batches(self, episodes: Episodes) -> Iterator[Episodes]:
        """Episodes of row numbers, as inputs. The last batch is filled up with repeats."""
        return (batch for batch, _ in in_batches(self.schema, self.stored, episodes))


def open_data(data: Source, settings: Settings) -> Table:
    targets = [*settings.targets(lambda _: True), *settings.targets(lambda _: False)]
    wanted = [*targets, *settings.roles.values(), *settings.ignore, *settings.categorical]
    table = open_table(data, "The data", wanted, settings.decimal)
    require(len(table), f"{table.name} has a header but no rows; give a whole copy.")
    return table


def load_dataset(table: Table, settings: Settings) -> Dataset:
    schema, stored, tasks = (_from_images if table.folder else _from_columns)(table, settings)
    trials = split_trials(tasks, settings.seed)
    key, most = jax.random.key(settings.seed), _MOST_SCORED_TASKS["validation"]
    fold_trials = [trials["validation"]] + [
        tasks.trial(tasks.folds == fold, jax.random.fold_in(key, len(SPLITS) + fold), most)
        for fold in range(1, tasks.folds.max() + 1)
    ]
    identity = Identity()
    if settings.task:
        once_each = joined([trial.once_each for trial in fold_trials])
        identity = measure_identity(schema, stored, once_each, tasks.ways)
    task_column = str(table.cells(settings.task).name) if settings.task else None
    return Dataset(
        schema,
        stored,
        tasks,
        task_column,
        trials,
        fold_trials,
        identity,
        list(table.notes),
        settings.seed,
    )


def split_trials(tasks: Tasks, seed: int) -> dict[str, Trial]:
    keys = jax.random.split(jax.random.key(seed), len(SPLITS))
    return {
        split: tasks.trial(tasks.in_split(split), key, _MOST_SCORED_TASKS[split])
        for split, key in zip(SPLITS, keys, strict=True)
    }


def _from_images(table: Table, settings: Settings) -> tuple[Schema, np.ndarray, Tasks]:
    given = ["target"] * (settings.target not in (None, CLASS)) + list(settings.roles)
    given += [name for name in ("ignore", "categorical") if getattr(settings, name)]
    given += ["objective"] * (settings.objective == "regression")
    require(
        not given,
        f"{table.name} is a folder of images, whose subfolders are the classes; leave out "
        f"--{', --'.join(given)}.",
    )
    tasks = ClassPool(table, dataclasses.replace(settings, target=CLASS), np.ones(len(table), bool))
    schema = Schema(image_size=settings.image_size)
    return schema, schema.read(table)[0], tasks


def _from_columns(table: Table, settings: Settings) -> tuple[Schema, np.ndarray, Tasks]:
    roles = {role: str(table.cells(name).name) for role, name in settings.roles.items()}
    ignored, categorical = (
        {table.cells(name).name for name in names}
        for names in (settings.ignore, settings.categorical)
    )
    named = _checked_purposes(table, settings, roles)
    packed, usable = read_molecules(table, roles.get("smiles"))
    tasks = (GivenTasks if settings.task else ClassPool)(table, settings, usable)
    training = tasks.rows_in(tasks.folds >= 0)

    def read_column(name: str) -> tuple[Column, np.ndarray] | str:
        if tasks.times is None or name != roles["order"]:
            return recognise(table, name, tasks.owners, training, name in categorical)
        times, dates = tasks.times[training], holds_dates(table.cells(name))
        if np.ptp(times) == 0:
            return "the same in all training rows"
        order = time_column(name, dates, times, tasks.owners[training], tasks.shots)
        return order, order.encoded(tasks.times)

    if "order" in roles:
        named.remove(roles["order"])
    inputs = set(table.frame.columns) - ignored - set(named)
    return *infer_schema(table, inputs, read_column, roles.get("smiles"), packed), tasks


def _checked_purposes(table: Table, settings: Settings, roles: dict[str, str]) -> list[str]:
    """The columns that the targets and the `roles` name, once for each purpose."""
    targets = [str(table.cells(name).name) for name in settings.targets(table.has)]
    require(targets, "Name the column to predict with --target.")
    check_limit("--target", "targets", len(targets), "fit them in several runs")
    require(
        len(targets) == 1 or settings.objective in (None, "regression"),
        "Several targets must all be numbers; fit a target of classes on its own.",
    )
    named = [*targets, *roles.values()]
    for role, name in [*(("target", name) for name in targets), ("smiles", roles.get("smiles"))]:
        require(
            named.count(name or "") < 2,
            f"The --{role} column {name!r} has another purpose too; choose one.",
        )
    return named
