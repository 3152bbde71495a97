"""MetaMix, which mixes query rows with support rows."""

from collections.abc import Iterable

import jax

from metadeconf.base.contexts import Pass
from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.parts import Regularizer
from metadeconf.regularizers.exchange import Mixing, as_sites


class Metamix(Mixing):
    """The regularizer that `metamix` builds: partners come from the support set."""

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
        >>> import jax, numpy as np
        >>> support = md.Rows(np.zeros((1, 1, 1)), np.zeros((1, 1, 1)))  # x = 0, y = 0.
        >>> query = md.Rows(np.zeros((1, 1, 1)), np.full((1, 1, 1), 4.0))  # x = 0, y = 4.
        >>> episodes, key = md.Episodes(support, query), jax.random.key(0)
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=0)  # It predicts 0.
        >>> part = md.metamix(share=0.75)
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> # The query's label becomes 0.75 × 4 + 0.25 × 0 = 3, so the loss is 3² instead of 4².
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)
        9.0

    References:
        Yao et al., "Improving generalization in meta-learning via task augmentation", ICML 2021.
    """
    return Metamix(concentration, as_sites(sites), share)
