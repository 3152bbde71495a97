"""Mixup within the query set."""

from collections.abc import Iterable

import jax

from metadeconf.base.contexts import Pass
from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.parts import Regularizer
from metadeconf.regularizers.exchange import Mixing, as_sites


class QueryMixup(Mixing):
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
    """Mixes each training query row with another one.

    Args:
        concentration, sites, share: As in `metamix`.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.query_mixup()
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), regularizers=part)
        >>> part in learner.parts
        True

    References:
        Jiang et al., ICML 2022, Appendix D.3, after Zhang et al., "mixup: beyond empirical risk
        minimization", ICLR 2018.
    """
    return QueryMixup(concentration, as_sites(sites), share)
