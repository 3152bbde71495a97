"""The record of a training run so far, which is what a checkpoint stores."""

import dataclasses
from typing import Any

from metadeconf.base.state import State


@dataclasses.dataclass(frozen=True)
class Progress:
    """All that a run needs to resume. The step decides the keys, and so the episodes to come.

    Attributes:
        best: The state that did best on validation tasks, or without those the latest.
        bins: The training pool's bin labels, if it has any, since another machine may cluster
            the same images differently.
        history: One record for each validation.
        seconds: The time spent in outer steps.
        position: The state of the batches' iterator, if it has one, as Grain's do.
    """

    state: State
    best: State
    bins: Any
    history: list[dict[str, Any]]
    seconds: float
    position: Any = None

    @property
    def arrays(self) -> dict[str, Any]:
        """Returns the fields that are stored as arrays. The others are stored as JSON."""
        return {"state": self.state, "best": self.best, "bins": self.bins}
