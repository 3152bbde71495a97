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
from metadeconf.auto.dataset.compounds import Compounds, KnownResults, numbered, read_molecules
from metadeconf.auto.dataset.draws import ScoringSet
from metadeconf.auto.dataset.embeddings import holds_lists, spread_lists
from metadeconf.auto.dataset.encoders import EncodedColumn
from metadeconf.auto.dataset.features import Column, recognise
from metadeconf.auto.dataset.identifying import Identity, measure_identity
from metadeconf.auto.dataset.names import joined_list, named_columns
from metadeconf.auto.dataset.pictures import check_room, image_paths, in_class_order, pool_splits
from metadeconf.auto.dataset.row_checks import note_repeats
from metadeconf.auto.dataset.schema import Schema, infer_schema
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.dataset.splitting import SPLITS, linked_tasks
from metadeconf.auto.dataset.task_names import read_groups, read_tasks
from metadeconf.auto.dataset.tasks import ClassPool, GivenTasks, Tasks
from metadeconf.auto.dataset.times import time_column
from metadeconf.auto.io.dates import holds_dates
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.reading import CLASS, Source, open_table
from metadeconf.auto.io.table import Table
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import InputError, require
from metadeconf.data.images import common_whites

# Validation runs again and again, so it has fewer.
_MOST_SCORED_TASKS = {"train": 1000, "validation": 1000, "test": 5000}
_TRAINING_KEYS = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Holds a table as tasks of numbers, with all that `fit` derives from it.

    Attributes:
        stored: A row for each row of the table, used or not.
        scoring_sets, fold_scoring_sets: The episodes that score each split, and each fold.
        compounds: The rows' molecules and all tasks' results for them, where those can be used.
    """

    schema: Schema
    stored: np.ndarray
    tasks: Tasks
    task_column: str | None
    scoring_sets: dict[str, ScoringSet]
    fold_scoring_sets: list[ScoringSet]
    identity: Identity
    notes: list[str]
    seed: int
    compounds: Compounds | None = None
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
        """Returns a key for training, which no scoring set has."""
        return jax.random.fold_in(jax.random.key(self.seed), _TRAINING_KEYS + seed)

    def batches(self, episodes: Episodes) -> Iterator[Episodes]:
        """Episodes of row numbers, as inputs. The last batch is filled up with repeats."""
        return (batch for batch, _ in in_batches(self.schema, self.stored, episodes))


def open_data(data: Source, settings: Settings) -> Table:
    table = open_table(data, "The data", settings.wanted, settings.decimal)
    table.missing = settings.missing
    require(len(table), f"{table.name} has a header but no rows; give a whole copy.")
    return table


def read_dataset(table: Table, settings: Settings) -> tuple[Schema, np.ndarray, Tasks]:
    """Returns the schema, the stored rows and the tasks."""
    schema, stored, tasks = (_from_images if table.folder else _from_columns)(table, settings)
    note_repeats(table, stored, tasks.labels, tasks.owners, tasks.names)
    return schema, stored, tasks


def load_dataset(table: Table, settings: Settings) -> Dataset:
    schema, stored, tasks = read_dataset(table, settings)
    scoring_sets = split_scoring_sets(tasks, settings.seed)
    key, most = jax.random.key(settings.seed), _MOST_SCORED_TASKS["validation"]
    fold_scoring_sets = [scoring_sets["validation"]] + [
        tasks.scoring_set(tasks.folds == fold, jax.random.fold_in(key, len(SPLITS) + fold), most)
        for fold in range(1, tasks.folds.max() + 1)
    ]
    identity = Identity()
    if settings.task:
        once_each = joined([scoring_set.once_each for scoring_set in fold_scoring_sets])
        identity = measure_identity(schema, stored, once_each, tasks.ways)
    task_column = joined_list(_columns(table, settings.task)) if settings.task else None
    compounds = None
    if schema.smiles and task_column and KnownResults.can_hold(tasks.targets):
        known = KnownResults.read(table.quiet(), task_column, schema.smiles, tasks.targets[0])
        compounds = Compounds.of([table], schema.smiles, known, tasks.names, tasks.owners)
        if settings.group:  # Of all tasks, since one that is too small to train on is still read.
            owners = read_tasks(table.quiet(), task_column)[0]
            groups = read_groups(table.quiet(), settings.group, task_column)[owners >= 0]
            compounds = dataclasses.replace(
                compounds, groups=linked_tasks(owners[owners >= 0], groups)
            )
        schema, stored = dataclasses.replace(schema, known=known.digest), numbered(stored)
    return Dataset(
        schema,
        stored,
        tasks,
        task_column,
        scoring_sets,
        fold_scoring_sets,
        identity,
        list(dict.fromkeys(table.notes)),
        settings.seed,
        compounds,
    )


def split_scoring_sets(tasks: Tasks, seed: int) -> dict[str, ScoringSet]:
    keys = jax.random.split(jax.random.key(seed), len(SPLITS))
    return {
        split: tasks.scoring_set(tasks.in_split(split), key, _MOST_SCORED_TASKS[split])
        for split, key in zip(SPLITS, keys, strict=True)
    }


def _from_images(table: Table, settings: Settings) -> tuple[Schema, np.ndarray, Tasks]:
    given = ["target"] * (settings.target not in (None, CLASS)) + list(settings.roles)
    given += [name for name in ("ignore", "categorical", "text") if getattr(settings, name)]
    given += ["objective"] * (settings.objective == "regression")
    require(
        not given,
        f"{table.name} is a folder of images, whose subfolders are the classes; leave out "
        f"--{', --'.join(given)}.",
    )
    if not settings.encoder:
        check_room(table, settings.image_size or 0)
    whites = common_whites(image_paths(table))
    pool_splits(table)
    in_class_order(table)
    tasks = ClassPool(table, dataclasses.replace(settings, target=CLASS), np.ones(len(table), bool))
    schema = Schema(image_size=settings.image_size, whites=whites)
    if settings.encoder:
        column = EncodedColumn.of_images(table, settings.encoder, settings.image_size)
        schema = Schema(encoded=[column], whites=whites)
    return schema, schema.read(table)[0], tasks


def _from_columns(table: Table, settings: Settings) -> tuple[Schema, np.ndarray, Tasks]:
    smiles, order = (name and table.column(name) for name in (settings.smiles, settings.order))
    ignored, categorical, texts = (
        set(map(table.column, names))
        for names in (settings.ignore, settings.categorical, settings.text or ())
    )
    named = _checked_purposes(table, settings, smiles, order)
    for name in texts & {*named, order, *ignored, *categorical}:
        raise InputError(f"The --text column {name!r} has another purpose too; choose one.")
    inputs, lists = set(table.frame.columns) - ignored - set(named), {}
    for name in sorted(
        name for name in inputs - categorical - texts if holds_lists(table.cells(name))
    ):
        entries = spread_lists(table, name)
        inputs, lists[name] = inputs - {name} | set(entries), len(entries)
    packed, usable = read_molecules(table, smiles)
    tasks = (GivenTasks if settings.task else ClassPool)(table, settings, usable)
    training = tasks.rows_in(tasks.folds >= 0)

    def read_column(name: str) -> tuple[Column, np.ndarray] | str:
        if name in texts:
            encoded = EncodedColumn.of_text(table, name, str(settings.encoder))
            return encoded, encoded.read(table)
        if tasks.times is None or name != order:
            return recognise(table, name, tasks.owners, training, name in categorical)
        times, dates = tasks.times[training], holds_dates(table.cells(name))
        if np.ptp(times) == 0:
            return "the same in all training rows"
        column = time_column(name, dates, times, tasks.owners[training], tasks.shots)
        column = dataclasses.replace(column, notation=tasks.time_notation)
        return column, column.encoded(tasks.times)

    schema, stored = infer_schema(table, inputs, read_column, smiles, packed)
    return dataclasses.replace(schema, lists=lists), stored, tasks


def _checked_purposes(
    table: Table, settings: Settings, smiles: str | None, order: str | None
) -> list[str]:
    """Returns the columns that have a purpose other than to be a plain input, once for each
    purpose."""
    targets = list(map(table.column, settings.targets(table.has)))
    require(targets, "Name the column to predict with --target.")
    check_limit("--target", "targets", len(targets), "fit them in several runs")
    require(
        len(targets) == 1 or settings.objective in (None, "regression"),
        "Several targets must all be numbers; fit a target of classes on its own.",
    )
    named = [*targets, *_columns(table, settings.task), *_columns(table, settings.group)]
    named += filter(None, [smiles])
    for role, name in [*(("target", name) for name in targets), ("smiles", smiles)]:
        require(
            name is None or [*named, order].count(name) < 2,
            f"The --{role} column {name!r} has another purpose too; choose one.",
        )
    for name in filter(None, [*named, order]):
        advice = "holds lists, which can only be inputs; give each entry a column of its own"
        require(not holds_lists(table.cells(name)), f"The column {name!r} {advice}.")
    return named


def _columns(table: Table, names: str | None) -> list[str]:
    return list(map(table.column, named_columns(names, table.has))) if names else []
