"""Assigns whole tasks, or whole groups of tasks, to splits and to cross-validation folds."""

import numpy as np
import scipy

from metadeconf.base.errors import require

SPLITS = ("train", "validation", "test")
# The fewest tasks that a fit needs: two for each split.
LEAST_TO_SPLIT = 6
# Validation and the test each get this share of the tasks, as in the customary 60/20/20 split.
_HELD_OUT_SHARE = 0.2
# The training split is cut into this many folds, each about the size of the validation split.
_TRAINING_FOLDS = 3


def linked_tasks(tasks: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns a number for each task, which is the same for tasks that a group links.

    `tasks` and `groups` have an entry for each row, and a group of -1 means none. A task that is in
    several groups joins them into one.
    """
    count, grouped = tasks.max() + 1, groups >= 0
    nodes = count + groups.max() + 1
    ends = (tasks[grouped], count + groups[grouped])
    graph = scipy.sparse.coo_array((np.ones(grouped.sum()), ends), (nodes, nodes))
    return np.unique(
        scipy.sparse.csgraph.connected_components(graph)[1][:count], return_inverse=True
    )[1]


def split_tasks(units: np.ndarray, least: int, seed: int) -> np.ndarray:
    """Assigns tasks to splits at random, and returns each task's index in `SPLITS`.

    Tasks with the same number in `units` stay together, and each split gets at least `least` tasks.
    """
    sizes = np.bincount(units)
    share = max(round(_HELD_OUT_SHARE * len(units)), least)
    # RandomState's stream is frozen, unlike Generator's, so a split outlives NumPy upgrades.
    order = np.random.RandomState(seed).permutation(len(sizes))
    # A unit far larger than a held-out split goes last, so that training gets it.
    order = order[np.argsort(sizes[order] > 1.5 * share, kind="stable")]
    places, taken = np.zeros(len(sizes), int), np.zeros(len(SPLITS), int)
    for unit in order:
        places[unit] = next((split for split in (2, 1) if taken[split] < share), 0)
        if unit == order[-1] and not taken[0]:
            places[unit] = 0
        taken[places[unit]] += sizes[unit]
    require(
        taken.min() >= least,
        f"The {len(sizes)} groups cannot be split so that training, validation and the test each "
        f"get {least} tasks; give more groups, or leave out --group.",
    )
    return places[units]


def deal_folds(units: np.ndarray, places: np.ndarray, least: int, seed: int) -> np.ndarray:
    """Returns each task's fold for cross-validation, or -1 for a test task.

    `units` and `places` are the argument and the result of `split_tasks`. Fold 0 is the validation
    split. The training split gives up to three more, of whole units and of at least `least` tasks
    each.
    """
    folds = np.where(places == SPLITS.index("validation"), 0, -1)
    training = places == SPLITS.index("train")
    training_units, members, sizes = np.unique(
        units[training], return_inverse=True, return_counts=True
    )
    count = max(min(_TRAINING_FOLDS, len(training_units) // least), 1)
    order = np.random.RandomState(seed).permutation(len(training_units))
    dealt, taken = np.zeros(len(training_units), int), np.zeros(count, int)
    for unit in order[np.argsort(-sizes[order], kind="stable")]:
        dealt[unit] = taken.argmin()
        taken[dealt[unit]] += sizes[unit]
    folds[training] = 1 + dealt[members]
    return folds
