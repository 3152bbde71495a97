"""Shared code for MetaMix, query mixup and Channel Shuffle, which pass values between rows."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.base.contexts import Layout, Pass, TaskContext
from metadeconf.base.episodes import Episodes, Rows, is_float_array
from metadeconf.base.errors import require, require_choice, require_fraction, require_number
from metadeconf.base.model import FEATURES, is_input
from metadeconf.base.parts import Need, Regularizer
from metadeconf.regularizers.pairing import check_whole_rows, mix, pair_rows


class Exchange(NamedTuple):
    """The random choices that say how one training task's rows exchange values.

    Attributes:
        at: For each candidate site, whether it was chosen.
        partners: For "support" or "query", the index of the row that each row takes values from.
        share: How much of its value a row keeps, as one number or one for each range of channels.
    """

    at: dict[str, jax.Array]
    partners: dict[str, jax.Array]
    share: Any


def draw_site(key: jax.Array, sites: Sequence[str], context: TaskContext) -> dict[str, jax.Array]:
    """Picks one of `sites` at random, and returns a flag for each site.

    If an earlier `Exchange` has chosen a site, that site is used instead. MetaMix shares Channel
    Shuffle's site in this way in their paper. It also makes two mixing methods mix the values in
    the same order as the labels.
    """
    pick = jax.random.randint(key, (), 0, len(sites))
    at = {site: pick == index for index, site in enumerate(sites)}
    for plan in context.earlier_plans:
        if isinstance(plan, Exchange):
            taken = jnp.stack(list(plan.at.values())).any()
            at = {
                site: jnp.where(taken, plan.at.get(site, False), at.get(site, False))
                for site in at | plan.at
            }
    return at


def as_sites(sites: str | Iterable[str] | None) -> tuple[str, ...] | None:
    """Turns a site's name, or several, into a tuple without repeats. None stays None."""
    if sites is None:
        return None
    named = (sites,) if isinstance(sites, str) else tuple(dict.fromkeys(sites))
    require(named, "The list of sites is empty; name at least one, or leave it out.")
    return named


def check_rows_first(site: str, values: jax.Array, partners: jax.Array) -> None:
    """Raises an error unless the values at a site have the rows on their first axis."""
    require(
        len(values) == len(partners),
        f"Site {site} has shape {list(values.shape)} for {len(partners)} rows; keep rows on axis "
        "0, or choose other sites.",
    )


@dataclasses.dataclass(frozen=True)
class Mixing(Regularizer, abc.ABC):
    """The base of mixup methods, which blend each query row and its label with a partner's.

    Attributes:
        concentration: a, where the query row's share of the blend is drawn from Beta(a, a).
        sites: The sites from which a task draws the one to mix at, or None for the default ones.
        share: A fixed share to use instead of a drawn one.
    """

    concentration: float
    sites: tuple[str, ...] | None
    share: float | None

    mixes_labels = True
    needs = frozenset({Need.QUERY_LOSS})

    def __post_init__(self) -> None:
        require_number("The concentration", self.concentration, positive=True)
        if self.share is not None:
            require_fraction("share", self.share)

    @abc.abstractmethod
    def donors(self, task: Episodes) -> Rows:
        """Returns the rows that partners come from."""

    @abc.abstractmethod
    def donor_values(self, site: str, values: jax.Array, context: Pass) -> jax.Array:
        """Returns the donors' values at a site, where the query rows have `values`."""

    def init(self, key: jax.Array, layout: Layout) -> None:
        for site in self.sites or ():
            require_choice(f"{self.name} site", site, layout.sites)
        layout.check_alterable(self.name, self.sites or ())
        layout.check_dense_labels(self.name, one_for_each_row=True)
        if self.sites is None and not is_float_array(layout.task.query.x):
            layout.check_inner_sites(self.name)

    def plan(self, task: Episodes, context: TaskContext) -> tuple[Any, Episodes]:
        query, donors = task.query, self.donors(task)
        if not len(donors.mask):
            return None, task
        check_whole_rows(self.name, task)
        site_key, share_key, partner_key = jax.random.split(context.key, 3)
        drawn = jax.random.beta(share_key, self.concentration, self.concentration)
        share = jnp.where(donors.mask.any(), drawn if self.share is None else self.share, 1)
        partners = pair_rows(partner_key, query.mask, donors.mask)
        query = query._replace(y=mix(share, query.y, donors.y[partners]))
        if query.bins is not None:
            require(
                donors.bins is not None,
                f"{self.name} mixes bin labels too; give the support rows their Rows.bins.",
            )
            query = query._replace(bins=mix(share, query.bins, donors.bins[partners]))
        at = draw_site(site_key, self.sites or _default_sites(query.x, context.sites), context)
        return Exchange(at, {"query": partners}, share), task._replace(query=query)

    def at_site(self, params: Any, site: str, values: jax.Array, context: Pass) -> jax.Array:
        plan = context.plan
        if plan is None or context.role != "query" or site not in plan.at:
            return values
        check_rows_first(site, values, plan.partners["query"])
        partner_values = self.donor_values(site, values, context)[plan.partners["query"]]
        require(
            partner_values.shape == values.shape,
            f"{self.name} mixes rows of shapes {list(values.shape[1:])} and "
            f"{list(partner_values.shape[1:])} at site {site}; pad them to one size.",
        )
        return mix(jnp.where(plan.at[site], plan.share, 1), values, partner_values)


def _default_sites(x: Any, sites: Sequence[str]) -> list[str]:
    """Returns the sites at which to mix by default, as MetaMix's published code chooses them.

    For images they are each block's input, and otherwise all sites. Inputs that are not an array of
    floats are left out.
    """
    mixable = [site for site in sites if not is_input(site) or is_float_array(x)]
    images = any(leaf.ndim >= 4 for leaf in jax.tree.leaves(x))
    return [site for site in mixable if site != FEATURES or not images] or [FEATURES]
