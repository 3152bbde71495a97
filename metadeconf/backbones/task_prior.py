"""A meta-learned prior over tasks: a mixture of Gaussian processes that adapts in closed form."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.backbones.bayesian import Bayesian
from metadeconf.base.columns import as_columns, check_columns, check_flat_rows, column_mask
from metadeconf.base.contexts import Layout, Output, Pass
from metadeconf.base.episodes import Rows, is_array, label_weights
from metadeconf.base.errors import require, require_choice, require_count
from metadeconf.base.head import Head, HeadContext
from metadeconf.base.learner import Learner
from metadeconf.base.model import FEATURES, INPUT
from metadeconf.base.parts import Backbone
from metadeconf.base.predictive import Gaussians
from metadeconf.base.weight_names import HEAD, Named
from metadeconf.gp.distributions import Predictive
from metadeconf.gp.likelihoods import Likelihood
from metadeconf.gp.prior import Prior

# The arguments of `task_prior` that name input columns.
_ROLES = ("time", "tanimoto", "outputs", "mean", "groups", "bound")
# Beyond this, a query label's loss grows only logarithmically, so that an outlier cannot dominate
# training. It is a rule of thumb: a normal label has this loss at about six standard deviations.
_SOFT_CAP = 20.0


@dataclasses.dataclass(frozen=True)
class LabelDistribution:
    """Wraps a `Predictive` so that its results are `[rows, 1]`, as those of `Gaussians` are."""

    predictive: Predictive

    def mean(self) -> jax.Array:
        return self.predictive.mean()[:, None]

    def quantile(self, share: float) -> jax.Array:
        return self.predictive.quantile(share)[:, None]


@dataclasses.dataclass(frozen=True)
class PriorHead(Head):
    """A head that predicts with the task prior, conditioned on a support set.

    Its weights are the prior's meta-learned parameters and the `Conditioned` posterior.
    """

    prior: Prior

    def predictive(self, weights: Any, features: jax.Array, context: HeadContext) -> Any:
        """Returns `Gaussians`, a `LabelDistribution` under a likelihood, or None for classes."""
        params, conditioned = weights
        if context.objective.ways:
            return None
        if self.prior.likelihood:
            predictive = self.prior.predictive(params, conditioned, features, context.inputs)
            return LabelDistribution(predictive)
        rows, variances = self.prior.latent(params, conditioned, features, context.inputs)
        return Gaussians(
            conditioned.log_weights, rows.means.swapaxes(0, 1), (variances + rows.noise).T
        )

    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        if not context.objective.ways:
            return self.predictive(weights, features, context).mean()[:, None]
        joint = self.prior.class_log_probabilities(*weights, features, context.inputs)  # type: ignore[call-arg]
        return jax.nn.logsumexp(joint, axis=0)[:, None]


@dataclasses.dataclass(frozen=True)
class TaskPrior(Bayesian):
    """The backbone that `task_prior` builds. It adapts by conditioning a `Prior`."""

    components: int
    rank: int
    prior: Prior

    @property
    def head(self) -> PriorHead:
        return PriorHead(self.prior)

    @property
    def brings_loss(self) -> bool:
        return self.prior.likelihood is not None

    def check(self, learner: Learner) -> None:
        require(
            not (self.prior.likelihood and learner.objective.ways),
            f"{self.name}'s likelihood is for numbers; leave it out, or use md.regression().",
        )
        for part in learner.regularizers:
            require(
                not part.mixes_labels,
                f"{part.name} mixes rows inside the network, where {self.name} cannot see it; "
                "leave one of them out.",
            )

    def init(self, key: jax.Array, layout: Layout) -> Any:
        """Returns the prior's initial parameters, which the docstring of `gp.prior` explains."""
        prior, x, outputs = self.prior, layout.task.query.x, layout.task.query.y.shape[-1]
        self._check_columns(layout, outputs)
        width, count, dtype = layout.sites[FEATURES][-1], self.components, layout.dtype
        features = np.zeros((0, width))
        _, mean_columns, kernel_columns = prior.inputs(
            features, x if is_array(x) and not layout.label_axes else features
        )
        basis_key, offsets_key = jax.random.split(key)
        # The components start with variances from low to high, so that they can specialise.
        log_scales = jnp.asarray(np.linspace(-1, 1, count) * (count > 1) / prior.pace, dtype)
        kernel = {"log_relevance": jnp.zeros((3, len(kernel_columns)), dtype)}
        params = {
            "kernel": kernel,
            "log_scales": jnp.tile(log_scales[:, None], len(prior.terms)),
            "basis": jax.random.normal(basis_key, (width, self.rank), dtype) * 0.3 / width**0.5,
            "amplitude": jnp.zeros(width, dtype),
            "mean": jnp.zeros((width, outputs), dtype),
            "linear": jnp.zeros((len(mean_columns), outputs), dtype),
            "context": jnp.zeros((len(mean_columns), outputs), dtype),
            "intercepts": jnp.zeros((count, outputs), dtype),
            "offsets": 0.1 * jax.random.normal(offsets_key, (count, self.rank, outputs), dtype),
        }
        if prior.time:
            kernel["log_decay"] = jnp.zeros(len(prior.time), dtype)
        if prior.outputs:
            kernel["loadings"] = jnp.eye(len(prior.outputs), dtype=dtype)
        if count > 1:
            params["log_shares"] = jnp.zeros(count, dtype)
        if not layout.objective.ways:
            params |= {"log_noise": log_scales, "noise": jnp.zeros(width, dtype)}
        if prior.likelihood:
            params["tails"] = jnp.zeros(count, dtype)
        if prior.likelihood and prior.likelihood.has_extra_zeros:
            params |= {"zeros": jnp.zeros(count, dtype), "zeros_by_row": jnp.zeros(width, dtype)}
        return params

    def at_site(self, params: Any, site: str, values: jax.Array, context: Pass) -> jax.Array:
        """Hides the columns of bounds and groups from the network, by setting them to 0."""
        # A query's bound would leak information about its label, and a group's code is no quantity.
        hidden = (*(self.prior.bound or ()), *(self.prior.groups or ()))
        if site != INPUT or not hidden:
            return values
        return jnp.where(column_mask(hidden, values.shape[-1]), 0, values)

    def solve(self, params: Any, features: jax.Array, support: Rows) -> Named:
        weights = label_weights(support).astype(features.dtype)
        conditioned = self.prior.condition(
            params, features, support.x, support.y, weights, support.classes
        )
        return {HEAD: (params, conditioned)}

    def row_loss(self, params: Any, output: Output, rows: Rows, context: Pass) -> Any:
        if output.predictive is None:  # For classes, the objective's own loss is the likelihood.
            return 0.0
        if not isinstance(output.predictive, LabelDistribution):
            return super().row_loss(params, output, rows, context)
        predictive, labels = output.predictive.predictive, self.prior.labels(rows.x, rows.y)
        likelihood = predictive.likelihood
        # The deviance is divided by about that of a constant prediction, which puts it on the scale
        # of a standardised label's squared error.
        reference = likelihood.deviance(
            *(likelihood.inverse(0 * labels.values + latent) for latent in (2, 0))
        )
        errors = likelihood.error(labels, predictive.mean()) / (reference / 4 + 1e-30)
        return _soft_capped(errors) + self.likelihood_weight * _soft_capped(
            -predictive.latent_log_prob(labels)
        )

    def _check_columns(self, layout: Layout, outputs: int) -> None:
        """Raises an error unless the named columns and the likelihood suit the data's shapes."""
        prior = self.prior
        for role in _ROLES:
            if columns := getattr(prior, role):
                check_flat_rows(f"{self.name}'s {role}", layout)
                check_columns(f"{self.name}'s {role}", columns, layout)
                require(
                    not layout.label_axes, f"{self.name}'s {role} needs one label for each row."
                )
                require(
                    jnp.issubdtype(layout.task.query.x.dtype, jnp.floating),
                    f"{self.name}'s {role} reads input columns, so make the inputs floats.",
                )
        require(
            prior.mean is None or len(prior.mean) == outputs,
            f"{self.name}'s mean needs a column for each of the {outputs} targets or classes.",
        )
        require(
            not prior.likelihood or (outputs == 1 and not layout.label_axes),
            f"{self.name}'s likelihood needs one label for each row, of the shape [rows, 1].",
        )


def _soft_capped(losses: jax.Array) -> jax.Array:
    """Leaves losses up to `_SOFT_CAP` as they are, and lets larger ones grow logarithmically."""
    beyond = jnp.maximum(losses - _SOFT_CAP, 0)
    return jnp.minimum(losses, _SOFT_CAP) + _SOFT_CAP * jnp.log1p(beyond / _SOFT_CAP)


def task_prior(
    components: int = 3,
    rank: int = 8,
    *,
    time: Iterable[int] | None = None,
    tanimoto: Iterable[int] | None = None,
    outputs: Iterable[int] | None = None,
    mean: Iterable[int] | None = None,
    groups: Iterable[int] | None = None,
    bound: int | None = None,
    likelihood: str | Likelihood | None = None,
    likelihood_weight: float = 0.5,
) -> Backbone:
    """Meta-learns how tasks vary, and adapts to a new one by Bayes' rule.

    It takes numbers, for which it gives intervals, or classes. Standardise the inputs and any
    numeric labels. Its time grows with the cube of the support rows. Where the inputs are images or
    integers, the features stand in for them.

    - The mean is linear in the inputs, in their mean over the support set, and in the model's
      features.
    - The kernel has a constant, a linear term with a scale for each input, `rank` learned features,
      and a squared-exponential and a Matérn-3/2 term with a length for each input.
    - The noise is a function of the features, and so is the amplitude of the nonlinear terms.

    For numbers, adaptation is exact. For classes, the process is on the logits, and adaptation
    takes two Newton steps of Laplace's approximation. With more than two classes, those steps use a
    bound on the curvature, and stop short of the mode.

    With a `likelihood`, the process is on a latent scale, and adaptation uses expectation
    propagation. Labels keep their own units, have heavy tails, and are doubted where the rest of
    the support set contradicts them. The backbone then trains on its own loss, which adds the
    likelihood's deviance to the labels' negative log probability.

    The linear terms and the distances read the inputs directly, so `query_dropout` does not hide a
    column from them. Leave such a column out, or use `feature_swap`.

    Args:
        components: The number of kinds of task, such as calm and noisy ones. Each has its own
            weights on the kernel's terms, noise and offset, and the support set decides among them.
        rank: How many learned features the kernel has.
        time: Input columns along which a task drifts. They get an exponential kernel.
        tanimoto: The input columns of a molecular fingerprint, which get a Tanimoto kernel.
        outputs: One-hot input columns that say which of several quantities a row's label is. How
            those go together within a task is learned.
        mean: Input columns with another model's predictions, such as those of boosted trees. They
            are added to the mean, so give one for each target, or a logit for each class.
        groups: Input columns with the code of a row's level in a further grouping, such as its
            product. A task's rows of one level share an effect. The network does not see them.
        bound: An input column that is 1 where the true label is at least the given one, -1 where
            it is at most that, and 0 where it is exact. The network does not see it. It needs a
            `likelihood`.
        likelihood: The kind of one numeric target: "normal", "count", "positive", "proportion" or
            "rating" (1 to 5), or any `likelihoods.Likelihood`. A name suits labels of about 1;
            for others give, say, `md.likelihoods.Count().fitted(labels)`.
        likelihood_weight: As in `mixture`. Classes are trained on their likelihood alone.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 8, 2)), np.full((1, 8, 1), 20.0))  # Eight counts of 20.
        >>> backbone = md.task_prior(likelihood="count")
        >>> learner = md.learner(md.models.mlp((8,)), md.regression(), backbone=backbone)
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> low, high = md.predict_distribution(learner, adapted, rows.x[0])[0, 0].tolist()
        >>> 0 <= low < 20 < high and high.is_integer()  # The interval's ends are counts.
        True

    References:
        It holds the mixed model of Laird and Ware, "Random-effects models for longitudinal data",
        Biometrics 1982, as the case in which only the linear mean, the intercept and the slopes are
        left.
    """
    require_count("components", components)
    require_count("rank", rank)
    if isinstance(likelihood, str):
        require_choice("likelihood", likelihood, Likelihood.kinds)
        likelihood = Likelihood.kinds[likelihood]()
    require(bound is None or likelihood, 'bound needs a likelihood, such as likelihood="normal".')
    given = zip(_ROLES, (time, tanimoto, outputs, mean, groups, bound), strict=True)
    columns = {role: as_columns(f"task_prior's {role}", indices) for role, indices in given}
    return TaskPrior(likelihood_weight, components, rank, Prior.of(likelihood, **columns))
