"""A stand-in for PyTorch's `DataLoader`, and a record of the batches that the real one yields.

With the extra `peers` installed, running this file records those batches again. It also checks that
training on the real loader gives the same state as training on a list of batches.
"""

import re
import types
from pathlib import Path

import chex
import jax
import numpy as np
import records
from helpers import KEY, build, make_episodes, take

import metadeconf as md

RECORDED = Path(__file__).with_suffix(".json")
BATCHES = [make_episodes(tasks=2, seed=seed) for seed in range(3)]
LEARNER, _ = build(BATCHES[0])
FORMS = {
    "episodes": lambda task: task,
    "pairs": lambda task: tuple(rows[:2] for rows in task),
    "four arrays": lambda task: (*task.support[:2], *task.query[:2]),
    "dicts": lambda task: {
        name: {"x": rows.x, "y": rows.y} for name, rows in task._asdict().items()
    },
}
COLLATE_MODULE = "torch.utils.data._utils.collate"


def trained(batches, steps=5, **options):
    return md.train(LEARNER, batches, key=KEY, steps=steps, **options)


def tasks_in(form):
    """Returns the tasks of the `BATCHES` one by one, as a data set in that form."""
    return [FORMS[form](take(batch, place)) for batch in BATCHES for place in range(2)]


def described(batch):
    """Returns a batch's containers, and the type, dtype and shape of each array, as text."""

    def describe(leaf):
        return f"{type(leaf).__name__} {np.asarray(leaf).dtype} {list(leaf.shape)}"

    return re.sub(r", \w+=None", "", repr(jax.tree.map(describe, batch)))


class Tensor:
    """An array that is neither NumPy's nor JAX's, and has a dtype that they do not know."""

    dtype = object()

    def __init__(self, array):
        self._array, self.shape = array, array.shape

    def __array__(self, dtype=None):  # Like PyTorch's, it has no argument `copy`.
        return np.asarray(self._array, dtype)


def collate(samples, *, collate_fn_map=None):
    """Stacks samples by PyTorch's rules: None is an error, and a tuple becomes a list."""
    first, options = samples[0], {"collate_fn_map": collate_fn_map}
    if type(first) in (collate_fn_map or {}):
        return collate_fn_map[type(first)](samples, **options)
    if isinstance(first, dict):
        return {key: collate([sample[key] for sample in samples], **options) for key in first}
    if not isinstance(first, tuple | list):
        raise TypeError(f"A batch cannot hold {type(first)}.")
    fields = [collate(field, **options) for field in zip(*samples, strict=True)]
    return first._make(fields) if hasattr(first, "_fields") else fields


class DataLoader:
    """Yields collated batches, and can be iterated again.

    Attributes:
        module: What stands for PyTorch's `COLLATE_MODULE`, with a table of types of its own.
    """

    def __init__(self, tasks, batch_size):
        self._batches = [tasks[at : at + batch_size] for at in range(0, len(tasks), batch_size)]
        self.module = types.ModuleType(COLLATE_MODULE)
        self.module.collate = collate
        self.module.default_collate_fn_map = {
            np.ndarray: lambda arrays, *, collate_fn_map: Tensor(np.stack(arrays))
        }

    def __iter__(self):
        for tasks in self._batches:
            yield collate(tasks, collate_fn_map=self.module.default_collate_fn_map)


if __name__ == "__main__":
    import torch.utils.data

    loaders = {form: torch.utils.data.DataLoader(tasks_in(form), 2) for form in FORMS}
    for loader in loaders.values():
        chex.assert_trees_all_equal(trained(loader), trained(BATCHES))
    first_batches = {form: described(next(iter(loader))) for form, loader in loaders.items()}
    records.write_json(RECORDED, first_batches, "torch")
