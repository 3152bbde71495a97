"""The base classes of backbones and regularizers, together called parts, and their hooks.

The inner and outer loops call these hooks, and know no method by name.
"""

import enum
import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax

from metadeconf.base.contexts import InnerStep, Layout, Output, Pass, TaskContext
from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.errors import InputError
from metadeconf.base.head import Head
from metadeconf.base.model import Linear
from metadeconf.base.objectives import Objective
from metadeconf.base.weight_names import Named, overlay

LossAndMetric = tuple[jax.Array, jax.Array]


class Need(enum.Enum):
    """Names what a regularizer or a setting may rely on, and a backbone may lack.

    Attributes:
        QUERY_LOSS: There is an outer loss on the query set.
        INNER_STEPS: There are gradient steps on the support set.
        UNROLLING: The meta-gradient passes through the inner steps.
    """

    QUERY_LOSS = "an outer loss on the query set"
    INNER_STEPS = "gradient steps on the support set"
    UNROLLING = "a meta-gradient that passes through the inner steps"


class Part:
    """The base of `Backbone` and `Regularizer`, with the hooks that they share."""

    @property
    def name(self) -> str:
        """Returns the name that messages use for the part: its class name in snake case."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def head(self) -> Head | None:
        """Returns a head to use in place of the plain linear one."""
        return None

    def check(self, learner: Any) -> None:
        """Raises an error if the part cannot work in the `Learner` that is being built."""

    def init(self, key: jax.Array, layout: Layout) -> Any:
        """Returns the part's own parameters. Raises an error if it does not fit the model."""
        return None

    def at_weights(self, params: Any, weights: Any, context: Pass) -> Any:
        """Alters the weights that one pass runs with."""
        return weights

    def at_site(self, params: Any, site: str, values: jax.Array, context: Pass) -> jax.Array:
        """Alters the values `[rows, ...]` at a site."""
        return values

    def at_linear(self, params: Any, layer: Linear, context: Pass) -> jax.Array:
        """Alters the outputs of a dense or convolutional layer, or of the linear head."""
        return layer.outputs

    def row_loss(self, params: Any, output: Output, rows: Rows, context: Pass) -> jax.Array | float:
        """Adds a value for each row, or for each label, to a pass's loss.

        It acts on support passes too, even at test time, unless it asks the `context`.
        """
        return 0.0


def overrides(part: Part, *hooks: str) -> bool:
    """Tells whether a part overrides any of these hooks."""
    base = Backbone if isinstance(part, Backbone) else Regularizer
    return any(
        getattr(getattr(part, hook), "__func__", None) is not getattr(base, hook)
        for hook in hooks
        if hasattr(base, hook)
    )


class Backbone(Part):
    """Says what adapts to a task (the fast weights), and how. Without overrides it is MAML.

    A subclass is usually a frozen dataclass, and overrides the hooks that it needs. Hooks are pure
    functions. `params` is what the part's `init` returned, which the outer loop learns. Rows reach
    a hook with one-hot classes and bins, a boolean mask, and any weights that the caller gave. Fast
    weights are a dict from names, such as "model/Dense_0/kernel", to arrays.

    Attributes:
        lacks: The members of `Need` that it cannot meet.
        works_by: Words for the messages that refuse a combination, such as "has no query loss".
        head: A `Head` to use in place of the linear one.
    """

    lacks: ClassVar[frozenset[Need]] = frozenset()
    works_by: ClassVar[str] = ""

    @property
    def brings_loss(self) -> bool:
        """Tells whether its `row_loss` replaces the objective's loss. The metric stays."""
        return False

    def start(self, params: Any, adaptable: Named) -> Named:
        """Returns the fast weights before adaptation.

        If all are the head's, the features are computed only once.
        """
        return adaptable

    def solve(self, params: Any, features: jax.Array, support: Rows) -> Named:
        """Returns the adapted fast weights, for a backbone that lacks inner steps.

        It must leave out the rows that `support.mask` does not mark. For the model before
        adaptation, none is marked. Each labelled token or pixel comes as a row of its own.
        """
        raise InputError(f"{self.name} takes no inner steps, so it must define solve.")

    def rates(self, params: Any, rates: Named) -> Named:
        """Returns the inner rate of each fast weight, given the inner loop's."""
        return rates

    def inner_penalty(self, params: Any, start: Named, fast: Named) -> jax.Array | float:
        """Adds a term on the fast weights to the support loss. An override may omit `params`."""
        return 0.0

    def inner_state(self, params: Any, start: Named) -> Any:
        """Returns the state with which `inner_update` starts each task."""
        return None

    def inner_update(
        self, params: Any, step: InnerStep, state: Any, context: Pass
    ) -> tuple[Named, Any]:
        """Returns the fast weights after an inner step, and the state for the next one."""
        return dict(step.moved), state

    def merge(self, params: Any, weights: Any, fast: Named) -> tuple[Any, Any]:
        """Returns the `params` that its hooks get in a pass, and the network's weights."""
        return params, overlay(weights, fast)

    def outer_loss(
        self,
        start: Named,
        fast: Named,
        support_loss: Callable[[Named], jax.Array],
        score_query: Callable[[Named], LossAndMetric],
    ) -> LossAndMetric:
        """Returns one task's outer loss and metric.

        For a backbone that lacks unrolling, `fast` is a constant. With `step_weights`, it is
        called after each inner step, and the results are weighed.
        """
        return score_query(fast)


class Regularizer(Part):
    """Changes how a learner trains. Regularizers act in the order given.

    A subclass is usually a frozen dataclass, and overrides the hooks that it needs. Hooks are pure
    functions. `params` is what the part's `init` returned, which the outer loop learns. Rows reach
    a hook with one-hot classes and bins, a boolean mask, and any weights that the caller gave.

    Attributes:
        needs: The members of `Need` that it relies on. A backbone that lacks one is refused.
        head: A `Head` to use in place of the linear one.
        mixes_labels: Whether it must act last, so that the others see each row's own label.
        reads_support_sites: Whether its query passes read `context.support_sites`.
        test_draws: How many random support passes an inner step averages at test time.
    """

    mixes_labels: ClassVar[bool] = False
    reads_support_sites: ClassVar[bool] = False

    @property
    def needs(self) -> frozenset[Need]:
        """Returns the `Need`s that it relies on. A backbone that lacks one is refused."""
        return frozenset()

    @property
    def test_draws(self) -> int:
        """Tells how many random support passes an inner step averages at test time."""
        return 1

    def not_adapted(self, params: Any) -> Iterable[str]:
        """Lists layers that the inner loop must leave alone, named as in `Layout.layers`."""
        return ()

    def rewrite_batch(self, key: jax.Array, episodes: Episodes, objective: Objective) -> Episodes:
        """Rewrites a whole training batch, for methods that pair tasks."""
        return episodes

    def rewrite_task(self, key: jax.Array, task: Episodes) -> Episodes:
        """Rewrites one training task's rows."""
        return task

    def plan(self, task: Episodes, context: TaskContext) -> tuple[Any, Episodes]:
        """Draws what holds for a whole training task, after all rewrites.

        It returns that plan, which passes get as `context.plan`, and the task with labels to match.
        """
        return None, task

    def inner_gradient(self, params: Any, gradient: Named, context: Pass) -> Named:
        """Alters the gradient of an inner step."""
        return gradient

    def task_penalty(
        self,
        params: Any,
        support: Rows,
        before: Callable[[], jax.Array],
        after: Callable[[], jax.Array],
    ) -> jax.Array | float:
        """Adds to a task's outer loss.

        `before()` and `after()` score its support set before and after adaptation, as `[rows, N]`.
        """
        return 0.0

    def batch_penalty(
        self, params: Any, initial_losses: Callable[[], tuple[jax.Array, jax.Array]]
    ) -> jax.Array | float:
        """Adds to the outer loss of a batch.

        `initial_losses()` gives each task's support loss before adaptation, and a mask of tasks.
        """
        return 0.0

    def penalty(self, params: Any, weights: Any) -> jax.Array | float:
        """Adds a term on the initial weights to the outer loss."""
        return 0.0
