"""Generated tables of tasks, with or without a shortcut that names each task."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.datasets.grouped_tables import GroupedTable

# A task has this many rows by default, and this many new tasks measure a model's true error. Like
# the sizes below, they are round choices.
ROWS, _NEW_TASKS = 50, 600
# A task's code has this many columns.
_CODE_COLUMNS = 8
# The "range" shortcut spreads the tasks' centres by these standard deviations, for inputs that
# matter and for idle ones. A wider spread would make the former too hard to learn from.
_RANGE_SPREAD, _IDLE_RANGE_SPREAD = 0.5, 1.5


class TaskKind(NamedTuple):
    """A family of generated tasks.

    Attributes:
        inputs: The number of input columns.
        label: Maps inputs `[tasks, rows, inputs]` and task parameters `[tasks, 1, 3]`, both uniform
            in ±1, to noise-free labels.
        seen: Maps the noisy labels to those in the table, such as classes.
        noise: The standard deviation of the normal noise on the labels.
        rows: The number of rows in each task.
    """

    inputs: int
    label: Callable[[np.ndarray, np.ndarray], np.ndarray]
    seen: Callable[[np.ndarray], np.ndarray] = np.asarray
    noise: float = 0.1
    rows: int = ROWS


def _linear(x: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Returns a linear function of the inputs, whose slopes depend on the task."""
    return 2 * (x * parameters).sum(-1)


def _wave(x: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Returns a sine wave whose amplitude, frequency and phase depend on the task."""
    amplitude, frequency = 1.5 + parameters[..., 0], 3 + parameters[..., 1]
    return amplitude * np.sin(frequency * x[..., 0] + np.pi * parameters[..., 2])


def _bump(x: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Returns a Gaussian bump whose centre and height depend on the task."""
    return (3 + parameters[..., 2]) * np.exp(-2 * np.square(x - parameters[..., :2]).sum(-1))


def _level(x: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Returns a linear function whose intercept and first slope depend on the task."""
    return 1.5 * parameters[..., 0] + (0.7 + 0.4 * parameters[..., 1]) * x[..., 0] + 0.5 * x[..., 1]


FAMILIES = {
    "linear": TaskKind(3, _linear),
    "wave": TaskKind(1, _wave),
    "bump": TaskKind(2, _bump),
    "boundary": TaskKind(3, _linear, lambda y: np.where(y > 0, "above", "below")),
    # Like most real tables, these have much noise and few rows, and differ mainly in their level.
    "level": TaskKind(3, _level, noise=0.8, rows=16),
    "skewed": TaskKind(3, _level, lambda y: np.exp(1.5 * y), noise=0.3, rows=16),
}
# What a table has beside the inputs that the labels depend on.
SHORTCUTS = {
    "id": "a category that names the task",
    "code": "numbers that are constant within a task",
    "noisy_id": "such numbers, with noise in every row",
    "range": "each task's inputs, and idle ones beside them, lie around a centre of its own",
}
HARMLESS = {
    "nothing": "nothing",
    "noise": "columns of noise",
    "helpful": "the task's true parameters",
    "alike": "a code, but all tasks are the same",
}


def planted(family: str, extra: str, tasks: int, seed: int) -> pd.DataFrame:
    """Generates a table of one of the `FAMILIES`, with an `extra` from `SHORTCUTS` or `HARMLESS`.

    The columns are "task", "y", the inputs and those of the extra. With the extra "nothing", the
    same seed gives the same tasks and labels.
    """
    random = np.random.default_rng(seed)
    inputs, label, seen, deviation, rows = FAMILIES[family]
    x = random.uniform(-1, 1, (tasks, rows, inputs))
    parameters = random.uniform(-1, 1, (tasks, 1, 3))
    clean = label(x, parameters[:1] if extra == "alike" else parameters)
    y = clean + random.normal(0, deviation, (tasks, rows))
    names = np.array([f"t{task:05}" for task in range(tasks)])[:, None, None]
    code = random.normal(size=(tasks, 1, _CODE_COLUMNS))
    noise = random.normal(size=(tasks, rows, _CODE_COLUMNS))
    idle = random.uniform(-1, 1, (tasks, rows, _CODE_COLUMNS - inputs))
    spreads = np.where(np.arange(_CODE_COLUMNS) < inputs, _RANGE_SPREAD, _IDLE_RANGE_SPREAD)
    blocks = {
        "id": {"site": names},
        "code": {"code": code},
        "noisy_id": {"code": code + 0.3 * noise},
        "range": {"x": np.concatenate([x, idle], axis=-1) + spreads * code},
        "nothing": {},
        "noise": {"noise": noise[..., :3]},
        "helpful": {"parameter": parameters},
        "alike": {"code": code},
    }
    columns = {"task": names[..., 0], "y": seen(y)}
    for name, block in ({"x": x} | blocks[extra]).items():
        columns |= {f"{name}{place}": block[..., place] for place in range(block.shape[-1])}
    return pd.DataFrame(
        {name: np.broadcast_to(cells, y.shape).ravel() for name, cells in columns.items()}
    )


def with_new_tasks(family: str, extra: str, tasks: int, seed: int, shots: int) -> GroupedTable:
    """Returns a `planted` table of known tasks, and many new ones of the same kind."""
    rows = planted(family, extra, tasks + _NEW_TASKS, seed)
    is_known, is_early = rows.task < f"t{tasks:05}", rows.groupby("task").cumcount() < shots
    parts = rows[is_known], rows[~is_known & is_early], rows[~is_known & ~is_early]
    objective = "classification" if family == "boundary" else "regression"
    return GroupedTable("task", "y", None, shots, objective, *parts)


def added_columns(family: str, extra: str) -> list[str]:
    """Returns the columns that an `extra` adds to the table."""
    return list(
        planted(family, extra, 1, 0).columns.difference(planted(family, "nothing", 1, 0).columns)
    )
