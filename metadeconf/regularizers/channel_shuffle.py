"""Channel Shuffle, which passes channels between classes."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.base.contexts import Layout, Pass, TaskContext
from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.errors import (
    require,
    require_choice,
    require_count,
    require_fraction,
)
from metadeconf.base.learner import Learner
from metadeconf.base.model import inner_sites
from metadeconf.base.parts import Regularizer
from metadeconf.regularizers.exchange import Exchange, as_sites, check_rows_first, draw_site

# The edges of the six channel ranges in the paper's code for 32 filters, as fractions.
_EDGES = np.array([0, 6, 11, 16, 22, 27, 32]) / 32


@dataclasses.dataclass(frozen=True)
class ChannelShuffle(Regularizer):
    """The regularizer that `channel_shuffle` builds.

    Its plan is an `Exchange` whose `share` is True for each range of channels that a row keeps.
    """

    chance: float
    start_step: int
    sites: tuple[str, ...] | None

    def check(self, learner: Learner) -> None:
        require(
            learner.objective.ways,
            "channel_shuffle swaps channels between classes, and regression has none; use metamix.",
        )

    def init(self, key: jax.Array, layout: Layout) -> None:
        layout.check_dense_labels(self.name, one_for_each_row=True)
        if self.sites is None:
            layout.check_inner_sites(self.name)
        for site in self.sites or ():
            require_choice("channel_shuffle site", site, layout.sites)

    def plan(self, task: Episodes, context: TaskContext) -> tuple[Any, Episodes]:
        if not (len(task.support.mask) and len(task.query.mask)):
            return None, task
        use_key, site_key, cycle_key, range_key = jax.random.split(context.key, 4)
        used = jax.random.bernoulli(use_key, self.chance)
        used &= context.outer_step >= self.start_step
        at = draw_site(site_key, self.sites or inner_sites(context.sites), context)
        cycle = jax.random.permutation(cycle_key, task.support.y.shape[-1])
        successors = jnp.empty_like(cycle).at[cycle].set(jnp.roll(cycle, -1))
        partners = {role: _partners(rows, successors) for role, rows in task._asdict().items()}
        kept_ranges = jax.random.permutation(range_key, len(_EDGES) - 1) > 0
        return Exchange({site: used & at[site] for site in at}, partners, kept_ranges), task

    def at_site(self, params: Any, site: str, values: jax.Array, context: Pass) -> jax.Array:
        plan = context.plan
        if plan is None or site not in plan.at:
            return values
        partners, channels = plan.partners[context.role], values.shape[-1]
        check_rows_first(site, values, partners)
        range_of_channel = np.digitize(np.arange(channels), np.round(_EDGES * channels)) - 1
        return jnp.where(plan.at[site] & ~plan.share[range_of_channel], values[partners], values)


def channel_shuffle(
    chance: float = 0.5, *, start_step: int = 0, sites: str | Iterable[str] | None = None
) -> Regularizer:
    """Gives each class about a sixth of another class's channels, and keeps its label.

    A training task draws one site, one range of channels and one cycle through its classes, for the
    support and query sets alike. Its paper decides once for each batch whether to shuffle, and uses
    it with `metamix`, which then acts at the same site.

    Args:
        chance: The share of tasks that are shuffled.
        start_step: The outer step from which it acts. Its paper waits 2,000 to 5,000 steps.
        sites: The sites to draw from; by default those inside the model, or else "features".

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.array([[[1.0] * 6, [-1.0] * 6]]), np.array([[0, 1]]))  # Two classes.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)
        >>> part = md.channel_shuffle(1.0, sites="features")
        >>> learner = md.learner(model, md.classification(2), inner=inner, regularizers=part)
        >>> head = {"head/kernel": np.tile([0.25, 0.0], (6, 1))}  # Each channel adds 0.25.
        >>> state = md.with_parameters(md.init(learner, key, episodes), head)
        >>> # One of six channels is swapped, so the right logit leads by 1 instead of 1.5.
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)  # log(1 + exp(-1))
        0.31

    References:
        Yao et al., "Improving generalization in meta-learning via task augmentation", ICML 2021.
    """
    require_fraction("The chance of a shuffle", chance)
    require_count("start_step", start_step, least=0)
    return ChannelShuffle(float(chance), start_step, as_sites(sites))


def _partners(rows: Rows, successors: jax.Array) -> jax.Array:
    """Returns each row's partner: for the i-th row of a class, the i-th row of the next class.

    `successors` gives each class's next class. A row that has no such partner is paired with
    itself.
    """
    labels = rows.y.argmax(-1)
    same_class = (labels[:, None] == labels) & rows.mask
    ranks = jnp.tril(same_class).sum(1)
    matches = (successors[labels][:, None] == labels) & (ranks[:, None] == ranks) & rows.mask
    return jnp.where(matches.any(1), matches.argmax(1), jnp.arange(len(labels)))
