"""Mixup within the query set."""

from collections.abc import Iterable

import jax

from metadeconf.base.contexts import Pass
from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.parts import Regularizer
from metadeconf.regularizers.exchange import Mixing, as_sites


class QueryMixup(Mixing):
    """The regularizer that `query_mixup` builds: partners come from the query set itself."""

    def donors(self, task: Episodes) -> Rows:
        return task.query

    def donor_values(self, site: str, values: jax.Array, context: Pass) -> jax.Array:
        return values


def query_mixup(
    concentration: float = 0.5,
    *,
    sites: str | Iterable[str] | None = None,
    share: float | None = None,
) -> Regularizer:
    """Mixes each training query row with a random query row of the same task.

    Args:
        concentration, sites, share: As in `metamix`.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 2, 1)), np.array([[[-1.0], [1.0]]]))  # Labels -1 and 1.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)  # It predicts 0.
        >>> part = md.query_mixup(share=0.5)
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> # The labels become 0 if the rows draw each other, and stay ±1 if each draws itself.
        >>> keys = jax.random.split(key, 30)
        >>> losses = np.array([md.meta_loss(learner, state, key, episodes) for key in keys])
        >>> np.unique(losses.round()).tolist()
        [0.0, 1.0]

    References:
        Jiang et al., ICML 2022, Appendix D.3, after Zhang et al., "mixup: beyond empirical risk
        minimization", ICLR 2018.
    """
    return QueryMixup(concentration, as_sites(sites), share)
