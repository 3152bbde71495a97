"""A prior over tasks: a mixture of Gaussian processes whose mean and kernel read a network.

`Prior.condition` adapts to a support set. Its result goes to `Prior.predictive` for labels with a
likelihood, to `Prior.class_log_probabilities` for classes, and to `Prior.latent` otherwise.

The learned `params` are a dict, which `TaskPrior.init` creates:

- "mean", "linear" and "context" weigh the network's features, the inputs, and the inputs' mean over
  the support set, in the prior mean.
- "basis" projects the features to the few that the kernel has slopes on.
- "intercepts" and "offsets" are each component's constant, and its mean slopes on those features.
- "log_shares" holds the components' prior logits, and "log_scales" their weights on the terms.
- "kernel" holds the inputs' relevances, the rate of drift, and the loadings of several targets.
- "amplitude" and "noise" map the features to factors on the nonlinear terms and on the noise.
- "log_noise", "tails" and "zeros" set each component's noise, and its probabilities of the heavy
  tail and of an extra zero. "zeros_by_row" lets the latter depend on the features.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from metadeconf.base.codec import Stored
from metadeconf.gp import kernels
from metadeconf.gp.arrays import (
    Array,
    constant,
    dot,
    log_softmax,
    middle_values,
    namespace,
    special,
)
from metadeconf.gp.conditioning import (
    Latent,
    Posterior,
    Propagation,
    given_classes,
    given_numbers,
    residuals_of,
)
from metadeconf.gp.distributions import Predictive
from metadeconf.gp.kernels import Kernel, Points
from metadeconf.gp.likelihoods.base import Labels, Likelihood

Columns = tuple[int, ...] | None


class PriorRows(NamedTuple):
    """The prior evaluated at a set of rows.

    Attributes:
        points: The rows as the kernel reads them.
        means: The latent means, `[..., components, rows, N]`.
        noise: Each label's noise variance, `[..., components, rows]`, or None for classes.
        zeros: The probability of an extra zero, `[..., components, rows]`, or None for classes.
    """

    points: Points
    means: Array
    noise: Array
    zeros: Array


class Conditioned(NamedTuple):
    """The prior conditioned on a support set, with all that is needed to predict query rows.

    Attributes:
        points: The support rows as the kernel reads them.
        summary: The support set's mean of the linear inputs, `[..., 1, inputs]`.
        informed: Whether there was a support row, `[..., 1, 1]`.
        posterior: Each component's Gaussian-process posterior.
        log_weights: The components' posterior log probabilities, `[..., components]`.
        shifts, scales: What each component adds to its mean, and multiplies its variances by, for a
            task far outside the prior; `[..., components, 1]`.
        surprise: How many standard deviations each support label is from what the others predict,
            followed by how far the task's level is from the prior's; `[..., components, rows + 1]`.
            It is None without a likelihood.
    """

    points: Points
    summary: Array
    informed: Array
    posterior: Posterior
    log_weights: Array
    shifts: Array = 0.0
    scales: Array = 1.0
    surprise: Array = None


@dataclasses.dataclass(frozen=True)
class Prior(Stored):
    """The task prior's settings and arithmetic. Its learned `params` are passed to each method.

    Arrays may have leading axes, such as one of tasks, and so may the `params`. The defaults are
    for training. A table's fit predicts with `_SERVED`, in `auto/predictors/network_training.py`.

    Attributes:
        terms: The kernel's terms, which each component weighs in its own way.
        time, tanimoto, outputs, mean, groups, bound: The indices of the input columns that hold, in
            turn: times, fingerprint bits, the one-hot code of a row's target, an offset to the
            mean, the codes of groupings, and the side of a label that is a bound.
        likelihood: The kind of numeric label. With None, numeric labels are plainly normal, and
            none is treated as an outlier.
        propagation: The settings of expectation propagation, which is used with a likelihood.
        pace: Learned logarithms are stored divided by this. An optimizer's steps then move them
            quickly enough for an irrelevant input to be switched off before the network overfits.
        few_inputs: With more inputs than this, the linear mean's inputs are scaled down, so that an
            optimizer's step moves the mean no further.
        roughness: How many times shorter the Matérn term's length scales start than the smooth
            term's.
        first_noise, least_noise: The noise's variance before training, and its floor.
        absent_margin: A class that a task lacks starts with a logit this much lower.
        newton_steps: The steps of Laplace's approximation, for classes.
        limit: How many standard deviations a label or a task's level may be off before it counts as
            an outlier.
        tail: The variance of a label from the heavy tail, as a multiple of the noise's.
        strange_share: The prior probability of an extra component for "strange" tasks. It copies
            the last component, which starts as the widest, and scales its variances up to fit the
            support set. With 0, it is left out.
    """

    terms: tuple[Kernel, ...]
    time: Columns = None
    tanimoto: Columns = None
    outputs: Columns = None
    mean: Columns = None
    groups: Columns = None
    bound: Columns = None
    likelihood: Likelihood | None = None
    propagation: Propagation = dataclasses.field(default_factory=Propagation)
    pace: float = 3.0
    few_inputs: int = 30
    roughness: float = 3.0
    first_noise: float = 0.25
    least_noise: float = 1e-4
    absent_margin: float = 30.0
    newton_steps: int = 2
    limit: float = 3.5
    tail: float = 9.0
    strange_share: float = 0.0

    @classmethod
    def of(cls, likelihood: Likelihood | None, **columns: Columns) -> "Prior":
        """Builds a prior with the standard kernel terms, and those that the columns' roles add.

        The terms' initial variances are rules of thumb, which training rescales.
        """
        terms = [
            kernels.Intercept(0.3),
            kernels.Slopes(0.05, "slopes"),
            kernels.Slopes(1.0, "learned"),
            kernels.SquaredExponential(0.1),
            kernels.Matern32(0.05),
            *[kernels.Drift(0.1)] * bool(columns["time"]),
            *[kernels.Tanimoto(0.3)] * bool(columns["tanimoto"]),
            *(kernels.SameLevel(0.03, index) for index in range(len(columns["groups"] or ()))),
        ]
        return cls(tuple(terms), likelihood=likelihood, **columns)  # type: ignore[arg-type]

    def inputs(self, features: Array, x: Array) -> tuple[Array, tuple[int, ...], tuple[int, ...]]:
        """Returns the array that the prior reads directly, and its mean's and kernel's columns.

        That array is `x` if its rows are flat and of floats, and otherwise the network's features.
        """
        direct = x if x.ndim == features.ndim and x.dtype.kind in "fV" else features
        width, hidden = direct.shape[-1], (self.mean, self.groups, self.bound)
        return (
            direct,
            _remaining_columns(width, *hidden),
            _remaining_columns(width, *hidden, self.tanimoto),
        )

    def labels(self, x: Array, y: Array) -> Labels:
        """Returns `y` `[..., rows, 1]` as `Labels`, with any bounds that a column of `x` marks."""
        return Labels(y[..., 0], x[..., self.bound[0]] if self.bound else None)

    def condition(
        self,
        params: Any,
        features: Array,
        x: Array,
        y: Array,
        weights: Array,
        classes: Array = None,
    ) -> Conditioned:
        """Adapts to support rows. `y` is `[..., rows, N]`, and padding has a weight of 0."""
        xp = namespace(features)
        total = weights.sum(-1)[..., None, None]
        summary = dot(weights[..., None, :], self._linear_inputs(features, x))
        summary, informed = summary / xp.where(total > 0, total, 1), total > 0
        rows = self._rows(params, features, x, summary, informed)
        covariance = self._covariance(params, rows.points, rows.points)
        support_fields = rows.points, summary, informed
        # From here on, arrays have an axis of components before that of the rows.
        weights, logits = weights[..., None, :], params.get("log_shares", xp.zeros(1, y.dtype))
        if self.likelihood:
            labels = self.labels(x[..., None, :, :], y[..., None, :, :])
            return Conditioned(
                *support_fields, *self._given_labels(rows, covariance, labels, weights, logits)
            )
        if rows.noise is None:
            absent = 0 if classes is None else self.absent_margin * ~classes
            posterior = given_classes(
                covariance, rows.means - absent, y[..., None, :, :], weights, self.newton_steps
            )
        else:
            noise = rows.noise / xp.where(weights > 0, weights, 1)
            posterior = given_numbers(
                covariance, y[..., None, :, :] - rows.means, noise, weights > 0
            )
        return Conditioned(*support_fields, posterior, log_softmax(logits + posterior.log_evidence))

    def latent(
        self, params: Any, conditioned: Conditioned, features: Array, x: Array
    ) -> tuple[Any, ...]:
        """Returns the query rows' `PriorRows` with posterior means, and the latent variances."""
        xp = namespace(features)
        rows = self._rows(params, features, x, conditioned.summary, conditioned.informed)
        between = self._covariance(params, conditioned.points, rows.points)
        loadings = (rows.points.loadings**2).sum(-1)[..., None, :] if self.outputs else 1.0
        variances = loadings * self._weighted_sum(
            params, [term.diagonal(rows.points) for term in self.terms], 1
        )
        if self.likelihood:
            scales = conditioned.scales
            means, noise, zeros = (
                self._with_strange(rows.means, -3) + conditioned.shifts[..., None],
                self._with_strange(rows.noise, -2) * scales,
                self._with_strange(rows.zeros, -2),
            )
            rows = PriorRows(rows.points, means, noise, zeros)
            between = self._with_strange(between, -3) * scales[..., None]
            variances = self._with_strange(variances, -2) * scales
        change, variances = conditioned.posterior.at(between, xp.asarray(variances))
        return rows._replace(means=rows.means + change), variances

    def class_log_probabilities(
        self, params: Any, conditioned: Conditioned, features: Array, x: Array
    ) -> Array:
        """Returns the joint log probabilities of component and class.

        They are `[..., components, rows, ways]`. Summing the probabilities over the components
        gives those of the classes.
        """
        rows, variances = self.latent(params, conditioned, features, x)
        # MacKay's approximation of the mean probability, for the difference of two logits.
        logits = rows.means / namespace(x, features).sqrt(1 + math.pi / 4 * variances)[..., None]
        return conditioned.log_weights[..., None, None] + log_softmax(logits)

    def predictive(
        self, params: Any, conditioned: Conditioned, features: Array, x: Array
    ) -> Predictive:
        """Returns the distribution of the queries' labels under the likelihood."""
        assert self.likelihood
        xp, (rows, variances) = namespace(features), self.latent(params, conditioned, features, x)
        weights = xp.exp(conditioned.log_weights)[..., None]
        zeros = (weights * rows.zeros).sum(-2)
        weights = weights * (1 - rows.zeros) / (1 - zeros[..., None, :])
        tails = self._with_strange(self._share(params["tails"])[..., None], -2)

        def both(usual: Array, heavy: Array) -> Array:
            return xp.concatenate([usual, heavy], axis=-2)

        return Predictive(
            self.likelihood,
            both(weights * (1 - tails), weights * tails),
            both(rows.means[..., 0], rows.means[..., 0]),
            both(variances + rows.noise, variances + self.tail * rows.noise),
            zeros,
        )

    def covariance(
        self, params: Any, conditioned: Conditioned, features: Array, x: Array
    ) -> tuple[Array, Array]:
        """Returns the posterior covariance of the queries' latent values, and each label's noise.

        The covariance is the whole mixture's, so it includes the spread of the components' means.
        """
        assert self.likelihood
        xp, (rows, variances) = namespace(features), self.latent(params, conditioned, features, x)
        prior, between = (
            self._with_strange(self._covariance(params, points, rows.points), -3)
            * conditioned.scales[..., None]
            for points in (rows.points, conditioned.points)
        )
        explained, means = dot(conditioned.posterior.root, between), rows.means[..., 0]
        weights = xp.exp(conditioned.log_weights)[..., None]
        deviations = means - (weights * means).sum(-2, keepdims=True)
        within = (weights[..., None] * (prior - dot(explained.mT, explained))).sum(-3)
        typical_labels = Labels(self.likelihood.inverse(means))
        noise = rows.noise + self.likelihood.site(means, variances + rows.noise, typical_labels)[1]
        return within + dot(deviations.mT, weights * deviations), (weights * noise).sum(-2)

    def _given_labels(
        self, rows: PriorRows, covariance: Array, labels: Labels, weights: Array, shares: Array
    ) -> tuple[Array, ...]:
        """Conditions on labels under the likelihood, allowing for a task far outside the prior.

        It returns the fields of `Conditioned` from `posterior` on. `shares` holds the components'
        prior logits.
        """
        assert self.likelihood
        xp, mask, means = namespace(covariance), weights > 0, rows.means[..., 0]
        variances = constant(xp.diagonal(covariance, axis1=-2, axis2=-1) + rows.noise)
        values, site_noise = self.likelihood.site(constant(means), variances, labels)
        residuals, counted = constant(residuals_of(self.likelihood, labels, values, means)), mask
        if self.likelihood.has_extra_zeros:
            counted = mask & (labels.values != 0)

        # If the labels' median is far outside the prior, the mean is shifted toward it, and the
        # component pays for that in evidence.
        level = xp.clip(0.0, *middle_values(residuals, counted))
        surprise = xp.abs(level) / xp.sqrt(
            middle_values(variances + site_noise, counted)[0] + self.least_noise
        )
        excess = xp.clip(surprise / self.limit, 1, 1e4)
        shifts, scales = level * (1 - excess**-4), xp.ones_like(level)
        costs = (self.limit**2 / 2 * (1 - excess**-6) + 2 * xp.log(excess))[..., 0]
        log_shares, limits = log_softmax(shares) - costs, xp.full(means.shape[-2:-1], self.limit)

        if self.strange_share:
            # The extra component's variances are scaled by the mean squared whitened residual.
            last = (slice(-1, None), slice(None))
            noise = (rows.noise + site_noise)[..., *last]
            residuals = xp.where(counted, residuals[..., *last], 0)[..., None]
            unscaled = given_numbers(covariance[..., *last, :], residuals, noise, counted)
            count = xp.maximum(counted.sum(-1, keepdims=True), 1)
            scale = xp.maximum((unscaled.weights * residuals).sum(-2) / count, 1)
            shifts = xp.concatenate([shifts, xp.zeros_like(scale)], axis=-2)
            scales = xp.concatenate([scales, scale], axis=-2)
            log_share = xp.full_like(scale[..., 0], math.log(self.strange_share))
            log_shares = xp.concatenate([log_shares, log_share], axis=-1)
            limits, surprise = xp.append(limits, 1e6), xp.concatenate([surprise, scale**0.5], -2)

        prior = Latent(
            self._with_strange(covariance, -3) * scales[..., None],
            self._with_strange(means, -2) + shifts,
            self._with_strange(rows.noise, -2) * scales,
            self._with_strange(rows.zeros, -2),
            limits[:, None].astype(means.dtype),
        )
        posterior, by_row = self.propagation.condition(self.likelihood, prior, labels, weights)
        log_weights = log_softmax(log_shares + posterior.log_evidence)
        return posterior, log_weights, shifts, scales, xp.concatenate([by_row, surprise], axis=-1)

    def _with_strange(self, values: Array, axis: int) -> Array:
        """Appends a copy of the last component for strange tasks, unless `strange_share` is 0."""
        if not self.strange_share:
            return values
        count = values.shape[axis]
        return namespace(values).take(values, np.r_[:count, count - 1], axis=axis)

    def _linear_inputs(self, features: Array, x: Array) -> Array:
        """Returns the linear mean's inputs, scaled down if there are more than `few_inputs`."""
        direct, linear, _ = self.inputs(features, x)
        return _take(direct, linear) / math.sqrt(max(len(linear) / self.few_inputs, 1))

    def _rows(
        self, params: Any, features: Array, x: Array, summary: Array, informed: Array
    ) -> PriorRows:
        """Evaluates the prior at some rows. `summary` and `informed` are as in `Conditioned`."""
        xp, linear = namespace(features), self._linear_inputs(features, x)
        direct = self.inputs(features, x)[0].astype(features.dtype)
        points = self._points(params, features, direct)
        if self.likelihood:  # Without support rows, a row's own inputs stand for its task's.
            summary = xp.where(informed, summary, linear)
        mean = dot(features, params["mean"]) + dot(summary, params["context"])
        mean = mean + dot(linear, params["linear"]) + (_take(direct, self.mean) if self.mean else 0)
        offsets = dot(points.learned[..., None, :, :], params["offsets"])
        means = mean[..., None, :, :] + params["intercepts"][..., None, :] + offsets
        if "log_noise" not in params:
            return PriorRows(points, means, None, None)
        by_row = _bounded_factor(dot(features, params["noise"][..., None])).mT
        noise = self.first_noise * self._positive(params["log_noise"])[..., None] * by_row
        zeros = xp.zeros_like(noise)
        if "zeros" in params:
            by_row = dot(features, params["zeros_by_row"][..., None]).mT / self.pace
            zeros = self._share(params["zeros"][..., None] + by_row)
        return PriorRows(points, means, noise + self.least_noise, zeros)

    def _points(self, params: Any, features: Array, direct: Array) -> Points:
        """Builds the kernel's inputs from the network's features and the directly read columns."""
        kernel, inputs = params["kernel"], _take(direct, self.inputs(direct, direct)[2])
        relevance = self._positive(kernel["log_relevance"]) / max(inputs.shape[-1], 1) ** 0.5
        slopes, smooth, rough = (relevance[..., index : index + 1, :] for index in range(3))
        time, loadings = _take(direct, self.time), _take(direct, self.outputs)
        return Points(
            inputs * slopes,
            inputs * smooth,
            inputs * (self.roughness * rough),
            dot(features, params["basis"]),
            _bounded_factor(dot(features, params["amplitude"][..., None])),
            time * self._positive(kernel["log_decay"])[..., None, :] if self.time else time,
            _take(direct, self.tanimoto),
            _take(direct, self.groups),
            dot(loadings, kernel["loadings"]) if self.outputs else loadings,
        )

    def _covariance(self, params: Any, first: Points, second: Points) -> Array:
        """Returns each component's prior covariances, `[..., components, first, second]`."""
        total = self._weighted_sum(params, [term(first, second) for term in self.terms], 2)
        if not self.outputs:
            return total
        return total * dot(first.loadings, second.loadings.mT)[..., None, :, :]

    def _weighted_sum(self, params: Any, values: list[Array], axes: int) -> Array:
        """Sums the kernel terms' values with each component's weights.

        The components get a new axis, in front of the values' last `axes` axes.
        """
        scales, new_axes = self._positive(params["log_scales"]), [None] * axes
        kept = [slice(None)] * axes
        return sum(
            term.variance * scales[..., index, *new_axes] * value[..., None, *kept]
            for index, (term, value) in enumerate(zip(self.terms, values, strict=True))
        )

    def _positive(self, stored: Array) -> Array:
        """Turns a stored logarithm into the positive number that it stands for."""
        return namespace(stored).exp(self.pace * stored)

    def _share(self, stored: Array) -> Array:
        """Turns a stored logit into a probability, which is about 5% at 0 and at most 98%."""
        return 0.98 * special(stored).expit(self.pace * stored - 3)


@functools.lru_cache(maxsize=256)
def _remaining_columns(width: int, *taken: Columns) -> tuple[int, ...]:
    """Returns the columns below `width` that are in none of the `taken` sets."""
    return tuple(sorted(set(range(width)).difference(*filter(None, taken))))


def _take(x: Array, columns: Columns) -> Array:
    """Selects columns. Consecutive ones are sliced, which compiles far quicker than a gather."""
    first, count = (columns[0], len(columns)) if columns else (0, 0)
    is_run = not columns or columns == tuple(range(first, first + count))
    return x[..., first : first + count] if is_run else x[..., np.array(columns)]


def _bounded_factor(logarithm: Array) -> Array:
    """Returns about exp(logarithm), but within e^±2, so that no row gets an extreme factor."""
    xp = namespace(logarithm)
    return xp.exp(2 * xp.tanh(logarithm / 2))
