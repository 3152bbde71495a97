"""Generated tables of tasks, with or without a shortcut that names each task."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

ROWS = 50
_NOISE = 0.1
_CODE_COLUMNS = 8
# How far apart tasks' centres lie. Inputs that matter would be too hard to learn from if further.
_RANGE_SPREAD, _IDLE_RANGE_SPREAD = 0.5, 1.5


class TaskKind(NamedTuple):
    """`label` maps inputs `[tasks, rows, inputs]` and a task's parameters `[tasks, 1, 3]`, both
    uniform in ±1, to labels."""

    inputs: int
    label: Callable[[np.ndarray, np.ndarray], np.ndarray]
    classes: bool = False


def _linear(x: np.ndarray, own: np.ndarray) -> np.ndarray:
    return 2 * (x * own).sum(-1)


def _wave(x: np.ndarray, own: np.ndarray) -> np.ndarray:
    return (1.5 + own[..., 0]) * np.sin((3 + own[..., 1]) * x[..., 0] + np.pi * own[..., 2])


def _bump(x: np.ndarray, own: np.ndarray) -> np.ndarray:
    return (3 + own[..., 2]) * np.exp(-2 * np.square(x - own[..., :2]).sum(-1))


FAMILIES = {
    "linear": TaskKind(3, _linear),
    "wave": TaskKind(1, _wave),
    "bump": TaskKind(2, _bump),
    "boundary": TaskKind(3, _linear, classes=True),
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
    """The columns are "task", "y", the inputs and the `extra`. With the extra "nothing", the same
    seed gives the same tasks and labels."""
    random = np.random.default_rng(seed)
    inputs, label, classes = FAMILIES[family]
    x, own = random.uniform(-1, 1, (tasks, ROWS, inputs)), random.uniform(-1, 1, (tasks, 1, 3))
    y = label(x, own[:1] if extra == "alike" else own) + random.normal(0, _NOISE, (tasks, ROWS))
    names = np.array([f"t{task:05}" for task in range(tasks)])[:, None, None]
    code = random.normal(size=(tasks, 1, _CODE_COLUMNS))
    noise = random.normal(size=(tasks, ROWS, _CODE_COLUMNS))
    idle = random.uniform(-1, 1, (tasks, ROWS, _CODE_COLUMNS - inputs))
    spreads = np.where(np.arange(_CODE_COLUMNS) < inputs, _RANGE_SPREAD, _IDLE_RANGE_SPREAD)
    blocks = {
        "id": {"site": names},
        "code": {"code": code},
        "noisy_id": {"code": code + 0.3 * noise},
        "range": {"x": np.concatenate([x, idle], axis=-1) + spreads * code},
        "nothing": {},
        "noise": {"noise": noise[..., :3]},
        "helpful": {"parameter": own},
        "alike": {"code": code},
    }
    columns = {"task": names[..., 0], "y": np.where(y > 0, "above", "below") if classes else y}
    for name, block in ({"x": x} | blocks[extra]).items():
        columns |= {f"{name}{place}": block[..., place] for place in range(block.shape[-1])}
    return pd.DataFrame(
        {name: np.broadcast_to(cells, y.shape).ravel() for name, cells in columns.items()}
    )
