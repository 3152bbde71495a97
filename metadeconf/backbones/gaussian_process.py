"""A Gaussian process on learned features."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.backbones.bayesian import (
    FIRST_LOG_NOISE,
    Bayesian,
    BayesianHead,
    precisions,
)
from metadeconf.base.columns import Columns, as_columns, check_columns, check_flat_rows
from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Rows, label_weights
from metadeconf.base.errors import require
from metadeconf.base.head import HeadContext
from metadeconf.base.learner import Learner
from metadeconf.base.model import FEATURES
from metadeconf.base.parts import Backbone
from metadeconf.base.predictive import Gaussians
from metadeconf.base.weight_names import HEAD, Named
from metadeconf.gp.conditioning import given_numbers
from metadeconf.gp.kernels import tanimoto
from metadeconf.gp.linear_heads import noise_variance

# The rows that a kernel compares, as their learned features and their raw inputs.
Points = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class KernelHead(BayesianHead):
    """A head that predicts with a Gaussian process's posterior.

    Its weights are the meta-learned parameters, the support set's `Points` and the `Posterior`.

    Attributes:
        tanimoto: The input columns of a molecular fingerprint, or None.
    """

    tanimoto: Columns

    def kernel(self, params: Any, first: Points, second: Points) -> jax.Array:
        """Returns the prior covariances: a constant, a linear and any Tanimoto term."""
        scales = jnp.exp(params["log_scales"])
        total = scales[0] + scales[1] * first[0] @ second[0].T / first[0].shape[-1]
        if self.tanimoto is None:
            return total
        bits = (x[:, np.array(self.tanimoto)].astype(total.dtype) for _, x in (first, second))
        return total + scales[2] * tanimoto(*bits)

    def predictive(self, weights: Any, features: jax.Array, context: HeadContext) -> Gaussians:
        params, support, posterior = weights
        query = (features, context.inputs)
        prior_variances = jax.vmap(lambda row: self.kernel(params, row, row)[0, 0])(
            jax.tree.map(lambda array: array[:, None], query)
        )
        mean_change, variances = posterior.at(self.kernel(params, support, query), prior_variances)
        return Gaussians(
            jnp.zeros(1, variances.dtype),
            (features @ params["mean"] + mean_change)[:, None],
            (variances + noise_variance(params["log_noise"]))[:, None],
        )


@dataclasses.dataclass(frozen=True)
class GaussianProcess(Bayesian):
    """The backbone that `gaussian_process` builds: it adapts by exact conditioning."""

    tanimoto: Columns

    @property
    def head(self) -> KernelHead:
        return KernelHead(self.tanimoto)

    def check(self, learner: Learner) -> None:
        super().check(learner)
        for part in learner.regularizers if self.tanimoto else ():
            require(
                not part.mixes_labels,
                f"{part.name} mixes rows inside the network, where the Tanimoto kernel cannot "
                "see it; leave one of them out.",
            )

    def init(self, key: jax.Array, layout: Layout) -> Any:
        if self.tanimoto:
            check_flat_rows("The Tanimoto kernel", layout)
            require(not layout.label_axes, "The Tanimoto kernel needs one label for each row.")
            check_columns("Tanimoto", self.tanimoto, layout)
        targets = layout.task.query.y.shape[-1]
        return {
            "mean": jnp.zeros((layout.sites[FEATURES][-1], targets), layout.dtype),
            "log_scales": jnp.zeros(3 if self.tanimoto else 2, layout.dtype),
            "log_noise": jnp.array(FIRST_LOG_NOISE, layout.dtype),
        }

    def solve(self, params: Any, features: jax.Array, support: Rows) -> Named:
        points = (features, support.x)
        posterior = given_numbers(
            self.head.kernel(params, points, points),
            support.y - features @ params["mean"],
            noise_variance(params["log_noise"]) / precisions(support),
            label_weights(support) > 0,
        )
        return {HEAD: (params, points, posterior)}


def gaussian_process(
    *, tanimoto: Iterable[int] | None = None, likelihood_weight: float = 1.0
) -> Backbone:
    """Regresses with a Gaussian process whose mean and kernel are linear in the features.

    It gives predictive intervals. Its time grows with the cube of the support rows.

    Args:
        tanimoto: The input columns of a molecular fingerprint, such as `range(1024)`. Their
            Tanimoto similarity is added to the kernel, with a meta-learned weight.
        likelihood_weight: As in `mixture`.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 0, y = 1.
        >>> learner = md.learner(md.models.mlp(()), md.regression(), backbone=md.gaussian_process())
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> # Untrained, the prior at x = 0 has mean 0 and variance 1, and the noise's is 0.25.
        >>> round(md.predict(learner, adapted, rows.x[0]).item(), 2)  # 1 / (1 + 0.25)
        0.8
        >>> interval = md.predict_distribution(learner, adapted, rows.x[0])[0, 0]
        >>> [round(end, 1) for end in interval.tolist()]  # 0.8 ± 1.96 √(0.2 + 0.25)
        [-0.5, 2.1]

    References:
        Patacchiola et al., "Bayesian meta-learning for the few-shot setting via deep kernels",
        NeurIPS 2020. The Tanimoto kernel is from Ralaivola et al., "Graph kernels for chemical
        informatics", Neural Networks 2005.
    """
    return GaussianProcess(likelihood_weight, as_columns("Tanimoto", tanimoto))
