"""A meta-learned prior over tasks: a mixture of Gaussian processes that adapts in closed form."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.backbones.bayesian import FIRST_LOG_NOISE, Bayesian, noise_variance, precisions
from metadeconf.backbones.posteriors import Posterior, given_classes, given_numbers
from metadeconf.backbones.prior_kernel import LOG_PACE, Points, PriorKernel, dot, positive
from metadeconf.base.columns import Columns, as_columns, check_columns, check_flat_rows
from metadeconf.base.contexts import Layout, Output, Pass
from metadeconf.base.episodes import Rows, is_array, label_weights, masked_mean
from metadeconf.base.errors import require, require_count
from metadeconf.base.head import Head, HeadContext
from metadeconf.base.learner import Learner
from metadeconf.base.model import FEATURES
from metadeconf.base.parts import Backbone
from metadeconf.base.predictive import Gaussians
from metadeconf.base.weight_names import HEAD, Named

# With more inputs than this, the linear mean is scaled down, so that a step moves it no further.
_FEW_INPUTS = 30
# A class that a task lacks starts with a logit this much lower.
_ABSENT_MARGIN = 30


class Prior(NamedTuple):
    """The prior at some rows: `means` is `[components, rows, N]`, and `noise` has each label's
    variance as `[components, rows]`, or is None for classes."""

    points: Points
    means: jax.Array
    noise: jax.Array | None


@dataclasses.dataclass(frozen=True)
class PriorHead(Head):
    kernel: PriorKernel
    mean: Columns

    def inputs(self, features: Any, x: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        """Returns what the prior reads directly, and which columns of it the mean and the kernel
        take."""
        direct = x if x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.floating) else features
        linear = np.setdiff1d(np.arange(direct.shape[-1]), self.mean or ())
        return direct, linear, np.setdiff1d(linear, self.kernel.tanimoto or ())

    def linear_inputs(self, features: jax.Array, x: jax.Array) -> jax.Array:
        direct, linear, _ = self.inputs(features, x)
        return _take(direct, linear) / math.sqrt(max(len(linear) / _FEW_INPUTS, 1))

    def prior(self, params: Any, features: jax.Array, x: jax.Array, summary: jax.Array) -> Prior:
        """Computes the prior at some rows.

        `summary` is the support set's mean of the `linear_inputs`.
        """
        direct, _, plain = self.inputs(features, x)
        direct = direct.astype(features.dtype)
        learned = dot(features, params["basis"])
        roles = (self.kernel.time, self.kernel.tanimoto, self.kernel.outputs)
        amplitude = _bounded_factor(dot(features, params["amplitude"]))
        points = Points(
            _take(direct, plain), learned, amplitude, *(_take(direct, some) for some in roles)
        )
        mean = dot(features, params["mean"]) + dot(summary, params["context"])
        mean += dot(self.linear_inputs(features, x), params["linear"])
        mean += _take(direct, self.mean) if self.mean else 0
        means = mean + params["intercepts"][:, None] + dot(learned, params["offsets"])
        if "log_noise" not in params:
            return Prior(points, means, None)
        by_row = jnp.log(_bounded_factor(dot(features, params["noise"])))
        log_noise = FIRST_LOG_NOISE + LOG_PACE * params["log_noise"][:, None] + by_row
        return Prior(points, means, noise_variance(log_noise))

    def weighted(self, params: Any, terms: dict[str, jax.Array]) -> jax.Array:
        """Returns each component's sum of the kernel's terms, on a new first axis."""
        scales = positive(params["log_scales"]).T
        weighted = (
            first * jnp.expand_dims(scale, range(1, terms[name].ndim + 1)) * terms[name]
            for (name, first), scale in zip(
                self.kernel.first_variances.items(), scales, strict=True
            )
        )
        return sum(weighted, jnp.zeros((), scales.dtype))

    def latent(self, weights: Any, features: jax.Array, context: HeadContext) -> Gaussians:
        """Returns the distribution of the labels, or for classes of the logits."""
        params, known, summary, posterior = weights
        points, means, noise = self.prior(params, features, context.inputs, summary)
        between = self.weighted(params, self.kernel.terms(params["kernel"], known, points))
        variances = self.weighted(params, self.kernel.diagonals(params["kernel"], points))
        left = jnp.maximum(variances - jnp.square(dot(posterior.root, between)).sum(1), 0)
        return Gaussians(
            jax.nn.log_softmax(params.get("log_shares", 0) + posterior.log_evidence),
            (means + dot(posterior.weights.mT, between).mT).swapaxes(0, 1),
            (left if noise is None else left + noise).T,
        )

    def predictive(
        self, weights: Any, features: jax.Array, context: HeadContext
    ) -> Gaussians | None:
        return None if context.objective.ways else self.latent(weights, features, context)

    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        latent = self.latent(weights, features, context)
        if not context.objective.ways:
            return latent.mean()[:, None]
        # MacKay's approximation of the mean probability, for the difference of two logits.
        logits = latent.means / jnp.sqrt(1 + math.pi / 4 * latent.variances)[..., None]
        joint = latent.log_weights[:, None] + jax.nn.log_softmax(logits)
        return jax.nn.logsumexp(joint, axis=1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class TaskPrior(Bayesian):
    components: int
    rank: int
    kernel: PriorKernel
    mean: Columns

    @property
    def head(self) -> PriorHead:
        return PriorHead(self.kernel, self.mean)

    def check(self, learner: Learner) -> None:
        for part in learner.regularizers:
            require(
                not part.mixes_labels,
                f"{part.name} mixes rows inside the network, where {self.name} cannot see it; "
                "leave one of them out.",
            )

    def init(self, key: jax.Array, layout: Layout) -> Any:
        x, outputs = layout.task.query.x, layout.task.query.y.shape[-1]
        self._check_columns(layout, outputs)
        width, count, dtype = layout.sites[FEATURES][-1], self.components, layout.dtype
        features = np.zeros((0, width))
        _, linear, plain = self.head.inputs(
            features, x if is_array(x) and not layout.label_axes else features
        )
        basis_key, offsets_key = jax.random.split(key)
        # The components start as a calm, a usual and a wild kind of task.
        log_scales = jnp.asarray(np.linspace(-1, 1, count) * (count > 1) / LOG_PACE, dtype)
        params = {
            "kernel": self.kernel.init(len(plain), dtype),
            "log_scales": jnp.tile(log_scales[:, None], len(self.kernel.first_variances)),
            "basis": jax.random.normal(basis_key, (width, self.rank), dtype) * 0.3 / width**0.5,
            "amplitude": jnp.zeros(width, dtype),
            "mean": jnp.zeros((width, outputs), dtype),
            "linear": jnp.zeros((len(linear), outputs), dtype),
            "context": jnp.zeros((len(linear), outputs), dtype),
            "intercepts": jnp.zeros((count, outputs), dtype),
            "offsets": 0.1 * jax.random.normal(offsets_key, (count, self.rank, outputs), dtype),
        }
        if count > 1:
            params["log_shares"] = jnp.zeros(count, dtype)
        if not layout.objective.ways:
            params |= {"log_noise": log_scales, "noise": jnp.zeros(width, dtype)}
        return params

    def solve(self, params: Any, features: jax.Array, support: Rows) -> Named:
        head, (x, y, mask, *_), weights = self.head, support, label_weights(support)
        summary = masked_mean(head.linear_inputs(features, x), weights)
        points, means, noise = head.prior(params, features, x, summary)
        covariances = head.weighted(params, self.kernel.terms(params["kernel"], points, points))

        def condition(covariance: jax.Array, mean: jax.Array, noise: Any) -> Posterior:
            if noise is None:
                absent = 0 if support.classes is None else ~support.classes
                return given_classes(covariance, mean - _ABSENT_MARGIN * absent, y, weights)
            return given_numbers(covariance, mean, y, mask, noise / precisions(support))

        return {HEAD: (params, points, summary, jax.vmap(condition)(covariances, means, noise))}

    def row_loss(self, params: Any, output: Output, rows: Rows, context: Pass) -> Any:
        # For classes, the objective's own loss is the likelihood.
        return 0.0 if output.predictive is None else super().row_loss(params, output, rows, context)

    def _check_columns(self, layout: Layout, outputs: int) -> None:
        for role, columns in (vars(self.kernel) | {"mean": self.mean}).items():
            if columns:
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
            self.mean is None or len(self.mean) == outputs,
            f"{self.name}'s mean needs a column for each of the {outputs} targets or classes.",
        )


def task_prior(
    components: int = 3,
    rank: int = 8,
    *,
    time: Iterable[int] | None = None,
    tanimoto: Iterable[int] | None = None,
    outputs: Iterable[int] | None = None,
    mean: Iterable[int] | None = None,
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
        likelihood_weight: As in `mixture`. Classes are trained on their likelihood alone.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> part = md.task_prior()
        >>> learner = md.learner(md.models.mlp((40,)), md.regression(), backbone=part)
        >>> part in learner.parts
        True

    References:
        It holds the mixed model of Laird and Ware, "Random-effects models for longitudinal data",
        Biometrics 1982, as the case in which only the linear mean, the intercept and the slopes are
        left.
    """
    require_count("components", components)
    require_count("rank", rank)
    roles = {"time": time, "tanimoto": tanimoto, "outputs": outputs, "mean": mean}
    columns = {role: as_columns(f"task_prior's {role}", given) for role, given in roles.items()}
    given_mean = columns.pop("mean")
    return TaskPrior(likelihood_weight, components, rank, PriorKernel(**columns), given_mean)


def _take(x: jax.Array, columns: Any) -> jax.Array:
    """A run of columns is sliced, which is far quicker to compile and to run than a gather."""
    places = np.asarray(() if columns is None else columns, int)
    first = int(places[0]) if len(places) else 0
    run = np.array_equal(places, first + np.arange(len(places)))
    return x[:, first : first + len(places)] if run else x[:, places]


def _bounded_factor(logarithm: jax.Array) -> jax.Array:
    """Returns about exp(logarithm), but within e^±2, so that a strange row gets no wild factor."""
    return jnp.exp(2 * jnp.tanh(logarithm / 2))
