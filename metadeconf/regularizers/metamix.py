"""MetaMix, which mixes query rows with support rows."""

from collections.abc import Iterable

import jax

from metadeconf.base.contexts import Pass
from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.parts import Regularizer
from metadeconf.regularizers.exchange import Mixing, as_sites


class Metamix(Mixing):
    reads_support_sites = True

    def donors(self, task: Episodes) -> Rows:
        return task.support

    def donor_values(self, site: str, values: jax.Array, context: Pass) -> jax.Array:
        return context.support_sites[site]


def metamix(
    concentration: float = 2.0,
    *,
    sites: str | Iterable[str] | None = None,
    share: float | None = None,
) -> Regularizer:
    """Mixes each training query row with a support row, at a site drawn for the task.

    Labels and bin labels are mixed alike. If there are fewer support rows, they serve in turn.

    With `query_dropout`, the support rows run under the query pass's mask, so a dropped unit stays
    dropped in the mixture.

    Args:
        concentration: a, where the query row's share λ ~ Beta(a, a) is drawn for the task. The
            paper has 2 for images and 0.5 for regression.
        sites: The sites to draw from. By default all, but not "features" for images, nor "input" if
            it holds integers.
        share: A fixed λ. With 1, nothing is mixed.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.metamix(0.5)
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), regularizers=part)
        >>> part in learner.parts
        True

    References:
        Yao et al., "Improving generalization in meta-learning via task augmentation", ICML 2021.
    """
    return Metamix(concentration, as_sites(sites), share)
