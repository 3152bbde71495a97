"""Extracts the past searches from a dataset, to learn the prior of `suggest` from them."""

import numpy as np

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.searching.kinds import Kinds
from metadeconf.auto.searching.learning import PastTask, learned_kinds

# The kinds are learned from at most this many rows of this many tasks.
_MOST_ROWS, _MOST_TASKS = 400, 96
# A task with fewer rows shows too little of its surface, and a table with more inputs needs the
# network's features.
LEAST_ROWS, _MOST_INPUTS = 12, 300
# At most this share of the rows may have a grouping's level that is too rare to be an input.
_MOST_UNNAMED = 0.2


def kinds_of(dataset: Dataset, among: np.ndarray) -> Kinds | None:
    """Learns the `Kinds` of the tasks that `among` marks, or returns None if they are not searches.

    Searches have one numeric target without bounds, and columns of numbers and categories.
    """
    schema, tasks = dataset.schema, dataset.tasks
    if tasks.ways or len(tasks.targets) > 1 or tasks.answers.sides is not None:
        return None
    if schema.smiles or schema.encoded or schema.times or schema.row_shape[0] > _MOST_INPUTS:
        return None
    random = np.random.default_rng(dataset.seed)
    members = tasks.rows_of_each(among)
    large = [rows for rows in members if len(rows) >= LEAST_ROWS]
    if 2 * len(large) < len(members):
        return None
    # A grouping's rare levels are no inputs, so only the fitted model could tell them apart.
    codes = [
        schema.stored_places(column.name)[0] for column in schema.categories if column.grouping
    ]
    if (dataset.stored[np.concatenate(large)][:, codes] < 0).mean(0).max(initial=0) > _MOST_UNNAMED:
        return None
    drawn = (random.permutation(large[at])[:_MOST_ROWS] for at in random.permutation(len(large)))
    past = [
        PastTask(
            np.nan_to_num(schema.decode(dataset.stored[rows])).astype(float),
            tasks.answers.y[rows, 0],
        )
        for rows, _ in zip(drawn, range(_MOST_TASKS), strict=False)
    ]
    informative = (column.column for column in dataset.identity.columns if column.informative)
    return learned_kinds(past, schema.inputs_of(informative))
