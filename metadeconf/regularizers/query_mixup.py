"""Mixup within the query set: Jiang et al., ICML 2022, Appendix D.3, after Zhang et al.,
"mixup: beyond empirical risk minimization", ICLR 2018."""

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
    """Mixes each training query row with another one. The arguments are those of `metamix`."""
    return QueryMixup(concentration, as_sites(sites), share)
