"""Says what to try against memorization, and leaves out what is in use already."""

from collections.abc import Collection

from metadeconf.base.objectives import Objective

# The cure that changes the data, where all the others are a part's name.
REMOVED_INPUTS = "removed inputs"
_FOR_ANY_LABELS = {
    REMOVED_INPUTS: "removing or centring the inputs that identify a task",
    "feature_swap": "feature_swap",
    "query_dropout": "query_dropout on the columns that identify a task",
}
_FOR_CLASSES = {"label_shuffle": "label_shuffle, if a label means nothing across tasks"}


def advice(objective: Objective, in_use: Collection[str]) -> str:
    cures = (_FOR_CLASSES if objective.ways else {}) | _FOR_ANY_LABELS
    untried = [words for name, words in cures.items() if name not in in_use]
    return f"Try {'; or '.join([*untried, 'more training tasks'])}."
