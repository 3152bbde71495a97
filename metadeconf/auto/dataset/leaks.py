"""Finds what makes a table's scores too good: copied rows, and inputs that restate the label."""

from typing import Any

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.names import as_names
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.dataset.tasks import ClassPool, Tasks
from metadeconf.auto.io.table import Table
from metadeconf.base.phrases import counted, listed

# These thresholds and limits are rules of thumb.
# A smaller share of copied rows than this hardly moves a score.
_MANY_COPIES = 0.05
# Rows of equal inputs are copies if their labels' agreement goes this share of the way from chance
# to perfect. Independent replicates often agree, but not that often.
_BEYOND_CHANCE = 0.7
# An input restates the label above this rank correlation, or below this share of unexplained
# variance. No noisy measurement follows another that closely.
_SAME_RANKS, _UNEXPLAINED = 0.9995, 1e-5
# The rows that are sampled, and the most columns that the slower tests take.
_SAMPLED_ROWS, _MOST_TERMS = 3000, 200
# The different labels, or the rows for each class, that a test needs to rule out chance.
_LEAST_VALUES = 10
# A sample takes this many successive rows at each place, so that it shows changes within tasks.
_RUN_OF_ROWS = 100


def find_copies(table: Table, schema: Schema, stored: np.ndarray, tasks: Tasks) -> None:
    """Notes the rows and the tasks that duplicate others. They are kept, since they may be real.

    Where inputs and labels are discrete, equal rows are ordinary, and other tasks have them too. So
    a repeated row counts as a copy only if no other task has it, and chance does not explain the
    table's repeats.
    """
    rows = np.flatnonzero(tasks.owners >= 0)
    inputs, labels = _input_hashes(table, schema, stored, tasks), _projected(tasks.answers.y, True)
    # A pool's label is its class, which would hide that two classes are copies.
    labels *= not isinstance(tasks, ClassPool)
    hashes = pd.DataFrame({"task": tasks.owners, "inputs": inputs, "labels": labels}).iloc[rows]
    if not (hashes.duplicated(["inputs", "labels"])).any():
        return
    hashes["row"] = pd.util.hash_pandas_object(hashes[["inputs", "labels"]], index=False)
    repeats = hashes.duplicated(["task", "row"])
    holders = hashes.row.map(hashes.row[~repeats].value_counts())
    copied = np.zeros(len(stored), bool)
    # In a pool, every row of a class has its label.
    beyond_chance = isinstance(tasks, ClassPool) or _are_beyond_chance(hashes)
    copied[rows] = repeats & (holders == 1) & beyond_chance
    what = "repeating another row of the same task or class in all inputs and labels, and kept"
    table.count(None, copied, what)
    if copied.sum() >= _MANY_COPIES * len(rows):
        table.doubts.append(
            f"{counted(int(copied.sum()), 'row')} repeat another row of their {tasks.unit}, which "
            "flatters the score. If they are copies, remove them and fit again."
        )
    contents = hashes.groupby("task").row.sum()
    twins = contents.map(contents.value_counts())
    is_rare = (holders <= hashes.task.map(twins)).groupby(hashes.task).mean() > 0.5
    if names := [tasks.names[task] for task in contents.index[(twins > 1) & is_rare]]:
        finding = f"These have the very same rows as another {tasks.unit}: {listed(names)}."
        remedy = " That flatters the score. If they are copies, remove them and fit again."
        is_many = len(names) >= 2 * _MANY_COPIES * len(contents)
        (table.doubts if is_many else table.notes).append(finding + remedy)


def find_restated_labels(table: Table, schema: Schema, stored: np.ndarray, tasks: Tasks) -> None:
    """Warns of inputs from which a label follows exactly, such as the label in another unit."""
    rows = _sampled(tasks.rows, 1 if tasks.ways else _RUN_OF_ROWS)
    owners = tasks.owners[rows]
    columns: list[Any] = [*schema.numbers, *(schema.categories if tasks.ways else ())]
    places = [schema.stored_places(column.name)[0] for column in columns]
    if not places:
        return
    x, names = (
        stored[rows[:, None], places].astype(float),
        np.array([column.name for column in columns]),
    )
    for target, y in zip(
        tasks.targets, tasks.answers.y[rows].reshape(len(rows), -1).T, strict=True
    ):
        known = ~np.isnan(y)
        if tasks.ways:
            restates = _restate_classes(x, y)
        else:
            restates = _restate_numbers(x[known], y[known], owners[known])
        for place, column in enumerate(schema.numbers[:_MOST_TERMS] if not tasks.ways else ()):
            if column.has_gaps:
                filled = known & (stored[rows, places[place] + column.width - 1] == 0)
                restates[place] |= _restate_numbers(
                    x[filled][:, [place]], y[filled], owners[filled]
                )[0]
        if restates.any():
            table.doubts.append(
                f"{target.name!r} follows exactly from {listed(names[restates])}, so the score "
                "says little. If that is not known before the label, leave it out with --ignore."
            )


def _sampled(rows: np.ndarray, run: int) -> np.ndarray:
    """Takes runs of successive rows from all over a large table, whose start may be unusual."""
    every = -(-len(rows) // _SAMPLED_ROWS)
    return rows[np.arange(len(rows)) // run % max(every, 1) == 0]


def _are_beyond_chance(hashes: pd.DataFrame) -> bool:
    """Tells whether rows of equal inputs share their labels far more often than by chance."""
    shuffled = hashes.sample(frac=1, random_state=0).sort_values("task", kind="stable")
    dealt = hashes.sort_values("task", kind="stable").assign(labels=shuffled.labels.to_numpy())
    repeats, by_chance = (
        rows.duplicated(["task", "inputs", "labels"]).sum() for rows in (hashes, dealt)
    )
    possible = hashes.duplicated(["task", "inputs"]).sum()
    return bool(repeats - by_chance > _BEYOND_CHANCE * (possible - by_chance))


def _restate_classes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Marks the columns whose values correspond one to one to the classes."""
    classes = len(np.unique(y))
    counts = [
        (len(set(column)), len(set(zip(column, y, strict=True)))) for column in x.T[:_MOST_TERMS]
    ]
    marks = [pair == (classes, classes) and len(y) > _LEAST_VALUES * classes for pair in counts]
    return np.pad(np.array(marks, bool), (0, x.shape[1] - len(marks)))


def _restate_numbers(x: np.ndarray, y: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Marks the columns that rank rows as the labels do, or else that give them as a linear sum.

    The relation must hold within tasks. Across tasks of very different scale, even a fair input
    such as last year's value has the same ranks as the label.
    """

    def within_tasks(values: np.ndarray) -> np.ndarray:
        return values - pd.DataFrame(values).groupby(owners).transform("mean").to_numpy()

    if len(np.unique(y)) < _LEAST_VALUES:
        return np.zeros(x.shape[1], bool)
    ranks = within_tasks(pd.DataFrame(np.column_stack([y, x])).rank().to_numpy())
    lengths = np.linalg.norm(ranks, axis=0)
    alike = np.abs(ranks[:, 0] @ ranks[:, 1:]) > _SAME_RANKS * lengths[0] * lengths[1:]
    if alike.any() or x.shape[1] > min(_MOST_TERMS, len(y) / 5):
        return alike
    x, y = within_tasks(x), within_tasks(y[:, None])[:, 0]
    y = y / (y.std() or 1)
    slopes = np.linalg.lstsq(x, y)[0]
    return (np.abs(slopes) * x.std(0) > 0.01) & (np.var(y - x @ slopes) < _UNEXPLAINED)


def _input_hashes(table: Table, schema: Schema, stored: np.ndarray, tasks: Tasks) -> np.ndarray:
    """Hashes each row's inputs, without the columns that number rows or name tasks."""
    flat, sample = stored.reshape(len(stored), -1), _sampled(tasks.rows, _RUN_OF_ROWS)
    owners = tasks.owners[sample]
    varies = (np.diff(flat[sample], axis=0)[np.diff(owners) == 0] != 0).any(0)
    counters = np.zeros_like(varies)
    for column in schema.numbers:
        (low, high), places = (
            column.notation.known_range or (0.5, 0.5),
            schema.stored_places(column.name),
        )
        cells = pd.DataFrame({"task": owners, "value": flat[sample, places[0]]})
        counters[places] = low % 1 == high % 1 == 0 and not cells.duplicated().any()
    used = varies & ~counters if (varies & ~counters).any() else varies
    parts = {"inputs": _projected(flat, used)}
    for category in schema.categories:  # Rare levels are all stored as -1, so names are read.
        if varies[place := schema.stored_places(category.name)[0]] and (flat[:, place] < 0).any():
            parts[f"levels {place}"] = pd.factorize(as_names(table.cells(category.name)))[0]
    return pd.util.hash_pandas_object(pd.DataFrame(parts), index=False).to_numpy()


def _projected(rows: np.ndarray, used: np.ndarray | bool) -> np.ndarray:
    """Returns a random projection of the rows, which is far quicker to hash than they are."""
    flat = rows.reshape(len(rows), -1)
    direction = np.random.default_rng(0).normal(size=flat.shape[1]) * used
    parts = np.array_split(flat, flat.size // 100_000 + 1)
    # Unlike BLAS, einsum rounds a row in the same way wherever it stands.
    sums = [np.einsum("ij,j", np.where(part == part, part, np.pi), direction) for part in parts]
    return np.concatenate(sums)
