"""Computes the digests by which work directories of formats 1 and 2 identify their data."""

import copy
import dataclasses
from typing import Any

import numpy as np

from metadeconf.auto.dataset.compounds import with_row_numbers
from metadeconf.auto.dataset.labels import read_labels
from metadeconf.auto.dataset.loading import Dataset, split_scoring_sets
from metadeconf.auto.dataset.tasks import GivenTasks
from metadeconf.auto.io.table import Table
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.migrations.reading import HABITS
from metadeconf.data.ragged import sorted_rows
from metadeconf.sources.cache import digest

_FORMAT_2 = "format 2: "


def digest_like(recorded: str, model: FittedModel, table: Table, dataset: Dataset) -> str:
    """Returns the digest of `table`, as `model` parses it, in the `recorded` digest's format."""
    table, tasks, schema = table.quiet(), dataset.tasks, model.schema
    stored, labels = _stored(model, table), tasks.answers.y
    if model.task_column:
        labels = read_labels(model.targets, table, tasks.owners >= 0)[0]
    if not model.targets[0].ways:
        labels = np.hstack(
            [target.scaled(y) for target, y in zip(model.targets, labels.T, strict=True)]
        )
    if not recorded.startswith(_FORMAT_2):
        return _of_format_1(model, dataset, stored, np.nan_to_num(labels))
    stored, contents = schema.comparable(
        table, with_row_numbers(stored) if schema.known else stored
    )
    # The model's own description has been through JSON, which the fresh one has not.
    times = [
        column if column.orders else dataclasses.replace(column, horizons=())
        for column in dataset.schema.times
    ]
    floors = {column.name: column.logarithm for column in schema.numbers}
    numbers = [
        dataclasses.replace(column, logarithm=floors.get(column.name, []))
        for column in dataset.schema.numbers
    ]
    checksums = {column.name: column.checksum for column in schema.encoded}
    encoded = [
        dataclasses.replace(column, checksum=checksums.get(column.name, ""))
        for column in dataset.schema.encoded
    ]
    habits = [habit for habit in schema.habits if habit not in HABITS]
    fresh = dataclasses.replace(
        dataset.schema,
        times=times,
        numbers=numbers,
        categories=schema.categories,
        encoded=encoded,
        habits=habits,
    )
    described = (fresh, tasks.targets, tasks.names, tasks.units, tasks.times)
    return _FORMAT_2 + digest(stored, labels, tasks.owners, *described, *contents)


def _stored(model: FittedModel, table: Table) -> np.ndarray:
    """Returns the stored inputs as earlier formats had them, with 0 for a missing number."""
    schema, stored = model.schema, model.schema.read(table)[0]
    if numbers := schema.inputs_of(column.name for column in schema.numbers):
        stored[:, numbers] = np.nan_to_num(stored[:, numbers])
    return stored


def _of_format_1(model: FittedModel, dataset: Dataset, stored: np.ndarray, labels: Any) -> str:
    """Returns the digest of format 1, which also covers the episodes that were scored."""
    tasks = copy.copy(dataset.tasks)
    if isinstance(tasks, GivenTasks):
        tasks.scored_episodes = 512
        if tasks.times is not None:  # Only the support rows were kept in order.
            tasks.rows = sorted_rows(tasks.owners, tasks.times, tasks.shots, dataset.seed)
            vars(tasks).pop("sampler", None)
    described = (repr(model.targets[0]).rpartition(", values=")[0] + ")").encode()
    scoring_sets = split_scoring_sets(tasks, dataset.seed).values()
    episodes = [rows.x for scoring_set in scoring_sets for rows in scoring_set.episodes]
    return digest(stored, labels, tasks.owners, described, *episodes)
