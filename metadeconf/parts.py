"""The hooks that a method fills in. The loops call these, and know no method by name.

A method is a frozen dataclass that overrides the hooks it needs. Hooks are pure functions. `own`
is what the part's `init` returned, which the outer loop learns. Rows reach a hook with dense
targets, a boolean mask, and one-hot bin labels if the caller gave any.
"""

import abc
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax

from metadeconf.episodes import Episodes, Rows
from metadeconf.objectives import Objective


class Pass(NamedTuple):
    """One run of the network.

    Attributes:
        role: Whose rows these are.
        training: True in meta-training; False in `adapt`, `predict` and evaluation.
        key: Differs by task, inner step, role, part and site.
    """

    role: Literal["support", "query"]
    training: bool
    key: jax.Array

    def fold_in(self, number: int) -> "Pass":
        return self._replace(key=jax.random.fold_in(self.key, number))


class Layout(NamedTuple):
    """What a part may read to shape its own parameters.

    Attributes:
        weights: The network's initial weights, as `{"model": ..., "head": ...}`.
        sites: The shape of one row at each site, from "input" to "features".
        task: One example task.
    """

    weights: Any
    sites: Mapping[str, tuple[int, ...]]
    task: Episodes


class Part:
    """The hooks that backbones and regularizers share."""

    def check(self, objective: Objective, others: "tuple[Part, ...]") -> None:
        """Raises an error if the part cannot work in the learner that is being built."""

    def init(self, key: jax.Array, layout: Layout) -> Any:
        """Returns the part's own parameters. Raises an error if it does not fit the model."""
        return None

    def at_site(self, own: Any, site: str, values: jax.Array, context: Pass) -> jax.Array:
        """Alters the values `[rows, ...]` at a site."""
        return values


class Backbone(Part, abc.ABC):
    """Says what adapts to a task (the fast weights), and how."""

    @abc.abstractmethod
    def start(self, own: Any, weights: Any) -> Any:
        """The fast weights before adaptation."""

    @abc.abstractmethod
    def step(self, own: Any, fast: Any, gradient: Any, rates: Mapping[str, float]) -> Any:
        """One inner update. `rates` has the inner rates of "model" and "head"."""

    @abc.abstractmethod
    def merge(self, own: Any, weights: Any, fast: Any) -> Any:
        """The weights that the network runs with."""


class Regularizer(Part):
    """Changes how the learner trains. Regularizers act in the order given."""

    @property
    def head_groups(self) -> int:
        """M, the rows that this part needs in the head."""
        return 1

    def rewrite_batch(self, key: jax.Array, episodes: Episodes) -> Episodes:
        """Rewrites a whole training batch, for methods that pair tasks."""
        return episodes

    def rewrite_task(self, key: jax.Array, task: Episodes) -> Episodes:
        """Rewrites one training task's rows."""
        return task

    def inner_gradient(self, own: Any, gradient: Any, context: Pass) -> Any:
        """Alters the gradient of an inner step."""
        return gradient

    def row_loss(self, own: Any, grid: jax.Array, rows: Rows, context: Pass) -> jax.Array | float:
        """Adds a value per row to a pass's loss, given the head's scores `[rows, M, N]`."""
        return 0.0

    def penalty(self, own: Any, weights: Any) -> jax.Array | float:
        """Adds a term on the initial weights to the outer loss."""
        return 0.0
