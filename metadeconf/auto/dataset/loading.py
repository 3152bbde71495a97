"""Builds the `Dataset` that every method in a fit shares: inputs, tasks and scoring episodes."""

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from metadeconf.auto.dataset.batches import in_batches
from metadeconf.auto.dataset.compounds import (
    WHOLE_MOLECULES,
    Compounds,
    KnownResults,
    holds_mixtures,
    read_molecules,
    with_row_numbers,
)
from metadeconf.auto.dataset.embeddings import holds_lists, spread_lists
from metadeconf.auto.dataset.encoders import EncodedColumn
from metadeconf.auto.dataset.episodes import Episodes, joined
from metadeconf.auto.dataset.features import Column, NumberColumn, recognise
from metadeconf.auto.dataset.groupings import Grouping, Pairs, holds_ids
from metadeconf.auto.dataset.identifying import Identity, measure_identity
from metadeconf.auto.dataset.label_marks import holds_sides
from metadeconf.auto.dataset.leaks import find_copies, find_restated_labels
from metadeconf.auto.dataset.names import as_names, joined_list, named_columns
from metadeconf.auto.dataset.pictures import check_room, image_paths, in_class_order, pool_splits
from metadeconf.auto.dataset.schema import Schema, infer_schema
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.dataset.splitting import SPLITS, linked_tasks
from metadeconf.auto.dataset.task_names import read_groups, read_tasks
from metadeconf.auto.dataset.tasks import ClassPool, GivenTasks, Tasks
from metadeconf.auto.dataset.times import time_column
from metadeconf.auto.io.dates import holds_dates
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.reading import CLASS, Dialect, Source, open_table
from metadeconf.auto.io.table import Table
from metadeconf.base.errors import InputError, require
from metadeconf.sources.images import common_whites

# The most tasks scored in each split, as round limits. Validation is repeated, so it has fewer.
_MOST_SCORED_TASKS = {"train": 1000, "validation": 1000, "test": 5000}
# Training's keys are folded in from this arbitrary offset, above those of the scoring sets.
_TRAINING_KEYS = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Holds a table as tasks of numbers, with all that `fit` derives from it.

    Attributes:
        stored: The inputs in the compact form that `Schema` describes, for every row, used or not.
        columns: The table's headers for the roles "task", "bound" and "weight", where given.
        notes: Messages for the user on what was left out, filled in or assumed in reading.
        left_out: The columns that could not serve as inputs.
        doubts: The reasons why scores on this table may be too good.
        pairs: For each of the schema's groupings, the (task, level) pairs that occur.
        compounds: The rows' molecules and all tasks' results for them, where those can be used.
    """

    schema: Schema
    stored: np.ndarray
    tasks: Tasks
    settings: Settings
    columns: dict[str, str]
    notes: list[str]
    left_out: list[str]
    doubts: list[str]
    pairs: list[Pairs]
    compounds: Compounds | None = None
    _shared: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @property
    def task_column(self) -> str | None:
        return self.columns.get("task")

    @property
    def seed(self) -> int:
        return self.settings.seed

    @functools.cached_property
    def scoring_sets(self) -> dict[str, ScoringSet]:
        """Returns the episodes that score each split."""
        return split_scoring_sets(self.tasks, self.seed)

    @functools.cached_property
    def fold_scoring_sets(self) -> list[ScoringSet]:
        """Returns the episodes that score each fold. The first fold is the validation split."""
        tasks, key, most = self.tasks, jax.random.key(self.seed), _MOST_SCORED_TASKS["validation"]
        return [self.scoring_sets["validation"]] + [
            tasks.scoring_set(
                tasks.folds == fold, jax.random.fold_in(key, len(SPLITS) + fold), most
            )
            for fold in range(1, tasks.folds.max() + 1)
        ]

    @functools.cached_property
    def identity(self) -> Identity:
        """Returns which input columns identify a task, measured on all but the test tasks."""
        if not self.task_column:
            return Identity()
        tasks = self.tasks
        episodes = joined([fold.first(fold.tasks).episodes for fold in self.fold_scoring_sets])
        if not tasks.ways:
            scales = np.array([(target.center, target.spread) for target in tasks.targets]).T
            episodes = Episodes._make(
                rows._replace(y=(rows.y - scales[0]) / scales[1]) for rows in episodes
            )
        identity = measure_identity(self.schema, self.stored, episodes, tasks.ways)
        return dataclasses.replace(identity, kept=self.settings.keep or ())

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
        """Returns a random key for training, which differs from those of the scoring sets."""
        return jax.random.fold_in(jax.random.key(self.seed), _TRAINING_KEYS + seed)

    def batches(self, episodes: Episodes) -> Iterator[Episodes]:
        """Yields the episodes in batches, with their row numbers replaced by inputs."""
        return in_batches(self.schema, self.stored, episodes)

    def for_fold(self, fold: int) -> "Dataset":
        """Returns the same data, without the rows that are withheld from a fold's model."""

        def without_withheld() -> Dataset:
            other = copy.copy(self)
            vars(other).update(
                tasks=self.tasks.without_rows(self.tasks.withheld == fold),
                # These describe the whole table, and are the same in every fold.
                identity=self.identity,
                scoring_sets=self.scoring_sets,
                stored_on_device=self.stored_on_device,
            )
            return other

        return self.shared(("fold", fold), without_withheld)

    def without_columns(self, names: Collection[str]) -> "Dataset":
        """Returns a copy in which the named columns are constant, and so carry no information.

        The shapes stay the same, so that nothing is compiled again.
        """
        stored, categories = self.stored.copy(), [column.name for column in self.schema.categories]
        for name in names:
            places = self.schema.stored_places(name)
            stored[:, places] = 0
            stored[:, places[0]] -= name in categories
        return dataclasses.replace(self, stored=stored, _shared={})

    def as_amounts(self) -> "Dataset":
        """Returns a copy in which numbered classes, such as ratings, are regression labels."""
        assert isinstance(self.tasks, GivenTasks)
        return dataclasses.replace(self, tasks=self.tasks.as_amounts(), _shared={})


def open_data(data: Source, settings: Settings) -> Table:
    """Opens the data as a table, in the dialect that the settings give. It must have rows."""
    dialect = Dialect(settings.decimal, settings.encoding, settings.date_format, settings.missing)
    table = open_table(data, "The data", settings.wanted, dialect)
    require(len(table), f"{table.name} has a header but no rows; give a whole copy.")
    return table


def read_dataset(table: Table, settings: Settings) -> tuple[Schema, np.ndarray, Tasks]:
    """Returns the schema, the stored rows and the tasks, and notes any leaks in the table."""
    schema, stored, tasks = (_from_images if table.folder else _from_columns)(table, settings)
    find_copies(table, schema, stored, tasks)
    find_restated_labels(table, schema, stored, tasks)
    return schema, stored, tasks


def load_dataset(table: Table, settings: Settings) -> Dataset:
    """Builds the `Dataset` of a table, with its groupings' pairs and its molecules' results."""
    schema, stored, tasks = read_dataset(table, settings)
    roles = {
        role: settings.roles[role] for role in ("task", "bound", "weight") if role in settings.roles
    }
    columns = {str(role): joined_list(_headers(table, names)) for role, names in roles.items()}
    task_column = columns.get("task")
    kept = list(map(table.column, settings.keep or ()))
    for name in kept:
        require(
            name in schema.places,
            f"The --keep column {name!r} is no input. {' '.join(table.notes)}".strip(),
        )
    pairs = []
    for place, grouping in enumerate(schema.groupings, start=schema.first_code):
        pairs.append(Pairs.of(grouping, stored[:, place], tasks.owners))
        stored[:, place] = pairs[-1].codes
    compounds = None
    if schema.smiles and task_column and KnownResults.can_hold(tasks.targets):
        known = KnownResults.read(
            table.quiet(), task_column, schema.smiles, tasks.targets[0], schema.result_settings
        )
        compounds = Compounds.of([table], schema.smiles, known, tasks.names, tasks.owners)
        if settings.group:  # Of all tasks, since one that is too small to train on is still read.
            owners = read_tasks(table.quiet(), task_column)[0]
            groups = read_groups(table.quiet(), settings.group, task_column)[owners >= 0]
            compounds = dataclasses.replace(
                compounds, groups=linked_tasks(owners[owners >= 0], groups)
            )
        schema, stored = dataclasses.replace(schema, known=known.digest), with_row_numbers(stored)
    settings, notes = dataclasses.replace(settings, keep=kept), list(dict.fromkeys(table.notes))
    return Dataset(
        schema,
        stored,
        tasks,
        settings,
        columns,
        notes,
        table.left_out,
        table.doubts,
        pairs,
        compounds,
    )


def split_scoring_sets(tasks: Tasks, seed: int) -> dict[str, ScoringSet]:
    """Draws the fixed episodes that score the training, validation and test splits."""
    keys = jax.random.split(jax.random.key(seed), len(SPLITS))
    return {
        split: tasks.scoring_set(tasks.in_split(split), key, _MOST_SCORED_TASKS[split])
        for split, key in zip(SPLITS, keys, strict=True)
    }


def _from_images(table: Table, settings: Settings) -> tuple[Schema, np.ndarray, Tasks]:
    """Reads a folder of images as a pool of classes, with one class for each subfolder."""
    unsupported = ["target"] * (settings.target not in (None, CLASS)) + list(settings.roles)
    unsupported += [name for name in ("ignore", "categorical", "text") if getattr(settings, name)]
    unsupported += ["objective"] * (settings.objective == "regression")
    require(
        not unsupported,
        f"{table.name} is a folder of images, whose subfolders are the classes; leave out "
        f"--{', --'.join(unsupported)}.",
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
    """Reads a table's tasks and labels, and takes the remaining columns as inputs."""
    smiles, order = (name and table.column(name) for name in (settings.smiles, settings.order))
    ignored, categorical, texts = (
        set(map(table.column, names))
        for names in (settings.ignore, settings.categorical, settings.text or ())
    )
    named = _checked_role_columns(table, settings, smiles, order)
    for name in texts & {*named, order, *ignored, *categorical}:
        raise InputError(f"The --text column {name!r} has another purpose too; choose one.")
    inputs, lists = set(table.frame.columns) - ignored - set(named), {}
    for name in sorted(
        name for name in inputs - categorical - texts if holds_lists(table.cells(name))
    ):
        entries = spread_lists(table, name)
        inputs, lists[name] = inputs - {name} | set(entries), len(entries)
    if smiles and holds_mixtures(table.cells(smiles)):
        table.shown.add(WHOLE_MOLECULES)
        table.notes.append(
            f"{table.name}: most SMILES have several parts, so salts and solvents are kept."
        )
    packed, usable = read_molecules(table, smiles)
    tasks = (GivenTasks if settings.task else ClassPool)(table, settings, usable)
    training = tasks.rows_in(tasks.folds >= 0)
    for name in sorted(inputs - categorical) if not (tasks.ways or settings.bound) else ():
        require(
            not holds_sides(table.cells(name), tasks.owners >= 0),
            f"The column {name!r} holds marks such as = and >. If they say which labels are only "
            f"bounds, give --bound={name}; otherwise name it in --categorical or --ignore.",
        )

    def read_column(name: str) -> tuple[Column, np.ndarray] | str:
        if name in texts:
            encoded = EncodedColumn.of_text(table, name, str(settings.encoder))
            return encoded, encoded.read(table)
        if tasks.times is None or name != order:
            return _plain_column(table, name, tasks, name in categorical)
        times, dates = tasks.times[training], holds_dates(table, table.cells(name))
        if np.ptp(times) == 0:
            return "the same in all training rows"
        column = time_column(name, dates, times, tasks.owners[training], tasks.shots)
        column = dataclasses.replace(column, notation=tasks.time_notation)
        return column, column.encoded(tasks.times)

    schema, stored = infer_schema(table, inputs, read_column, smiles, packed)
    return dataclasses.replace(schema, lists=lists), stored, tasks


def _plain_column(
    table: Table, name: str, tasks: Tasks, categorical: bool
) -> tuple[Column, np.ndarray] | str:
    """Reads an input column as `recognise` does, and adds a grouping if its numbers act as ids."""
    training, grouped = tasks.rows_in(tasks.folds >= 0), isinstance(tasks, GivenTasks)
    recognised = recognise(table, name, tasks.owners, training, categorical, grouped)
    if isinstance(recognised, str) or not (grouped and isinstance(recognised[0], NumberColumn)):
        return recognised
    if not as_names(table.cells(name)[training].head(200)).str.fullmatch(r"\d*").all():
        return recognised
    labels = pd.Series(tasks.answers.y.reshape(len(training), -1)[training, 0]).rank()
    labels -= labels.groupby(tasks.owners[training]).transform("mean")
    if not holds_ids(recognised[1][training, 0], labels.fillna(0).to_numpy()):
        return recognised
    return dataclasses.replace(
        recognised[0], grouping=Grouping.of(table, name, tasks.owners)
    ), recognised[1]


def _checked_role_columns(
    table: Table, settings: Settings, smiles: str | None, order: str | None
) -> list[str]:
    """Returns the columns that have a role, such as target or task, and so are not plain inputs.

    It refuses roles that conflict. A column is listed once for each role. The `--order` column is
    checked too, but not listed, since it is also an input.
    """
    targets = list(map(table.column, settings.targets(table.has)))
    require(targets, "Name the column to predict with --target.")
    check_limit("--target", "targets", len(targets), "fit them in several runs")
    require(
        len(targets) == 1 or settings.objective in (None, "regression"),
        "Several targets must all be numbers; fit a target of classes on its own.",
    )
    named = [*targets, *_headers(table, settings.task), *_headers(table, settings.group)]
    marks = {
        role: table.column(name)
        for role, name in settings.roles.items()
        if role in ("bound", "weight")
    }
    named += filter(None, [smiles, *marks.values()])
    for role, name in [*(("target", name) for name in targets), ("smiles", smiles), *marks.items()]:
        require(
            name is None or [*named, order].count(name) < 2,
            f"The --{role} column {name!r} has another purpose too; choose one.",
        )
    for name in filter(None, [*named, order]):
        advice = "holds lists, which can only be inputs; give each entry a column of its own"
        require(not holds_lists(table.cells(name)), f"The column {name!r} {advice}.")
    return named


def _headers(table: Table, names: str | None) -> list[str]:
    """Returns the table's headers for a comma-separated list of column names."""
    return list(map(table.column, named_columns(names, table.has))) if names else []
