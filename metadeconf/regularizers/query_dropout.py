"""MAML-Dropout (Jiang et al.), which applies dropout to the query passes of meta-training."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.columns import Columns, as_columns, check_columns, column_mask
from metadeconf.base.contexts import Layout, Pass
from metadeconf.base.errors import require, require_choice, require_share
from metadeconf.base.model import HIDDEN, INPUT, is_input
from metadeconf.base.parts import Need, Regularizer


@dataclasses.dataclass(frozen=True)
class QueryDropout(Regularizer):
    """The regularizer that `query_dropout` builds."""

    rate: float
    sites: tuple[str, ...]
    columns: Columns
    per_row: bool

    needs = frozenset({Need.QUERY_LOSS})

    def init(self, key: jax.Array, layout: Layout) -> None:
        for site in self.sites:
            require_choice("dropout site", site, (HIDDEN, *layout.sites))
        layout.check_alterable(self.name, self.sites)
        if HIDDEN in self.sites:
            layout.check_inner_sites(self.name)
        check_columns("Dropout", self.columns, layout)

    def at_site(self, params: Any, site: str, values: jax.Array, context: Pass) -> jax.Array:
        chosen = site in self.sites or (HIDDEN in self.sites and not is_input(site))
        if not (chosen and context.trains_on_query and self.rate):
            return values
        shape = values.shape if self.per_row else values.shape[1:]
        kept = jax.random.bernoulli(context.key, 1 - self.rate, shape)
        dropped = jnp.where(kept, values / (1 - self.rate), 0)
        if site == INPUT and self.columns is not None:
            return jnp.where(column_mask(self.columns, shape[-1]), dropped, values)
        return dropped


def query_dropout(
    rate: float,
    *,
    sites: str | Iterable[str] | None = None,
    columns: Iterable[int] | None = None,
    per_row: bool = False,
) -> Regularizer:
    """Drops units on the query passes of meta-training, with a new mask per task and inner step.

    Args:
        rate: The chance that a unit is dropped. The others are scaled by `1 / (1 - rate)`.
        sites: "hidden" for every site after the input, as in the paper, or names such as "input"
            and "features". The default is "hidden", or "input" if `columns` are given.
        columns: Drop only these entries of the input's last axis. This is not the paper's method:
            it tells the learner where the shortcut is.
        per_row: Draw a mask for each row. By default a task's rows share one, as in Eq. 4.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 1, y = 1.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)
        >>> part = md.query_dropout(0.5, sites="input")
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> state = md.with_parameters(state, {"head/kernel": np.ones((1, 1))})  # It predicts x.
        >>> # In training, x is dropped to 0 or scaled to 2. Either way the error is 1.
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)
        1.0
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> round(md.predict(learner, adapted, rows.x[0]).item(), 2)  # Nothing is dropped here.
        1.0

    References:
        Jiang et al., "The Role of Deconfounding in Meta-learning", ICML 2022, Eq. 4.
    """
    require_share("The dropout rate", rate)
    if sites is None:
        sites = HIDDEN if columns is None else INPUT
    sites = (sites,) if isinstance(sites, str) else tuple(sites)
    require(sites, 'Dropout has no sites; name at least one, such as "hidden".')
    require(
        columns is None or INPUT in sites,
        'Dropout columns belong to the input; add "input" to the sites.',
    )
    return QueryDropout(float(rate), sites, as_columns("Dropout", columns), per_row)
