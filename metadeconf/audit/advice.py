"""Suggests cures for memorization, leaving out those that are in use or cannot work."""

from collections.abc import Collection
from typing import Any

from metadeconf.base.learner import Learner
from metadeconf.base.objectives import Objective
from metadeconf.base.parts import Need

# This cure changes the data. The other keys of `_CURES` are the names of regularizers.
REMOVED_INPUTS = "removed inputs"
_CURES = {
    "label_shuffle": "label_shuffle, if your tasks keep fixed labels that mean nothing",
    REMOVED_INPUTS: "removing or centring the inputs that identify a task",
    "feature_swap": "feature_swap",
    "query_dropout": "query_dropout on the columns that identify a task",
}


def advice(
    objective: Objective, x: Any, learner: Learner | None = None, data_cures: Collection[str] = ()
) -> str:
    """Returns a sentence that lists the cures for memorization that are still worth trying.

    `x` holds the inputs of a batch of tasks. `data_cures` names the cures that were already applied
    to the data.
    """
    lacks = learner.backbone.lacks if learner else frozenset()
    has_columns = getattr(x, "ndim", None) == 3
    is_applicable = {
        # A head that is solved from the support set has no order of labels to memorise.
        "label_shuffle": objective.ways and Need.INNER_STEPS not in lacks,
        "feature_swap": has_columns,
        "query_dropout": has_columns and Need.QUERY_LOSS not in lacks,
    }
    in_use = {*data_cures, *(part.name for part in (learner.parts if learner else ()))}
    untried = [
        words
        for name, words in _CURES.items()
        if is_applicable.get(name, True) and name not in in_use
    ]
    return f"Try {'; or '.join([*untried, 'more training tasks'])}."
