"""A prior over tasks: a mixture of Gaussian processes whose mean and kernel read a network."""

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
    """Holds the prior at some rows.

    Attributes:
        means: `[..., components, rows, N]`.
        noise: Each label's variance, `[..., components, rows]`, or None for classes.
        zeros: The probability of an extra zero, `[..., components, rows]`, or None likewise.
    """

    points: Points
    means: Array
    noise: Array
    zeros: Array


class Conditioned(NamedTuple):
    """Holds a prior that has seen a support set.

    Attributes:
        summary: The support set's mean of the linear inputs, `[..., 1, inputs]`.
        informed: Whether there was a support row, `[..., 1, 1]`.
        log_weights: The components' posterior, `[..., components]`.
        shifts, scales: What each component adds to its mean, and multiplies its variances by, for
            a task far outside the prior; `[..., components, 1]`.
        surprise: How many standard deviations each support label, and last the task's level, is
            from what the rest predicts, `[..., components, rows + 1]`; None without a likelihood.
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
    """Holds the settings of the prior. Its learned `params` are an argument of each method.

    The columns are as in `task_prior`. Arrays may have leading axes, such as one of tasks, and so
    may the `params`.

    Attributes:
        likelihood: With None, numeric labels are plainly normal, and none is doubted.
        pace: Logarithms are stored divided by this. An optimizer's steps then move them quickly
            enough for an idle input to be switched off before the network overfits.
        few_inputs: With more inputs, the linear mean is scaled down, so a step moves it no further.
        roughness: How many times shorter the Matérn term's lengths start than the smooth term's.
        first_noise, least_noise: The noise's variance before training, and its floor.
        absent_margin: A class that a task lacks starts with a logit this much lower.
        newton_steps: The steps of Laplace's approximation, for classes.
        limit: How many standard deviations a label or a task's level may be off without doubt.
        tail: The variance of a label from the heavy tail, as a multiple of the noise's.
        strange_share: The prior probability of a task that is like the wildest component, but on a
            scale of its own. With 0, that further component is left out.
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
        """Builds the prior with a kernel term for each role that the columns have."""
        terms = [
            kernels.Intercept(0.3),
            kernels.Slopes(0.05, "slopes"),
            kernels.Slopes(1.0, "learned"),
            kernels.SquaredExponential(0.1),
            kernels.Matern32(0.05),
            *[kernels.Drift(0.1)] * bool(columns["time"]),
            *[kernels.Tanimoto(0.3)] * bool(columns["tanimoto"]),
            *(kernels.SameLevel(0.03, place) for place in range(len(columns["groups"] or ()))),
        ]
        return cls(tuple(terms), likelihood=likelihood, **columns)  # type: ignore[arg-type]

    def inputs(self, features: Array, x: Array) -> tuple[Array, tuple[int, ...], tuple[int, ...]]:
        """Returns what the prior reads directly, and the columns for its mean and its kernel."""
        direct = x if x.ndim == features.ndim and x.dtype.kind in "fV" else features
        width, hidden = direct.shape[-1], (self.mean, self.groups, self.bound)
        return direct, _others(width, *hidden), _others(width, *hidden, self.tanimoto)

    def labels(self, x: Array, y: Array) -> Labels:
        """Returns the labels `[..., rows, 1]` together with the marks of their bounds."""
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
        known = rows.points, summary, informed
        # From here on, an axis of components stands before the rows.
        weights, shares = weights[..., None, :], params.get("log_shares", xp.zeros(1, y.dtype))
        if self.likelihood:
            labels = self.labels(x[..., None, :, :], y[..., None, :, :])
            return Conditioned(
                *known, *self._given_labels(rows, covariance, labels, weights, shares)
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
        return Conditioned(*known, posterior, log_softmax(shares + posterior.log_evidence))

    def latent(self, params: Any, known: Conditioned, features: Array, x: Array) -> tuple[Any, ...]:
        """Returns the `PriorRows` of queries with their posterior means, and their variances."""
        xp = namespace(features)
        rows = self._rows(params, features, x, known.summary, known.informed)
        between = self._covariance(params, known.points, rows.points)
        loadings = (rows.points.loadings**2).sum(-1)[..., None, :] if self.outputs else 1.0
        variances = loadings * self._summed(
            params, [k.diagonal(rows.points) for k in self.terms], 1
        )
        if self.likelihood:
            scales = known.scales
            means, noise, zeros = (
                self._with_strange(rows.means, -3) + known.shifts[..., None],
                self._with_strange(rows.noise, -2) * scales,
                self._with_strange(rows.zeros, -2),
            )
            rows = PriorRows(rows.points, means, noise, zeros)
            between = self._with_strange(between, -3) * scales[..., None]
            variances = self._with_strange(variances, -2) * scales
        change, variances = known.posterior.at(between, xp.asarray(variances))
        return rows._replace(means=rows.means + change), variances

    def class_log_probabilities(
        self, params: Any, known: Conditioned, features: Array, x: Array
    ) -> Array:
        """Returns `[..., components, rows, ways]`. The classes' are their sums."""
        rows, variances = self.latent(params, known, features, x)
        # MacKay's approximation of the mean probability, for the difference of two logits.
        logits = rows.means / namespace(x, features).sqrt(1 + math.pi / 4 * variances)[..., None]
        return known.log_weights[..., None, None] + log_softmax(logits)

    def predictive(self, params: Any, known: Conditioned, features: Array, x: Array) -> Predictive:
        """Returns the distribution of the queries' labels under the likelihood."""
        assert self.likelihood
        xp, (rows, variances) = namespace(features), self.latent(params, known, features, x)
        weights = xp.exp(known.log_weights)[..., None]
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
        self, params: Any, known: Conditioned, features: Array, x: Array
    ) -> tuple[Array, Array]:
        """Returns the posterior covariance of the queries' latent values, and each label's noise.

        The covariance includes what the components disagree on.
        """
        assert self.likelihood
        xp, (rows, variances) = namespace(features), self.latent(params, known, features, x)
        prior, between = (
            self._with_strange(self._covariance(params, points, rows.points), -3)
            * known.scales[..., None]
            for points in (rows.points, known.points)
        )
        explained, means = dot(known.posterior.root, between), rows.means[..., 0]
        weights = xp.exp(known.log_weights)[..., None]
        apart = means - (weights * means).sum(-2, keepdims=True)
        within = (weights[..., None] * (prior - dot(explained.mT, explained))).sum(-3)
        usual = Labels(self.likelihood.inverse(means))
        noise = rows.noise + self.likelihood.site(means, variances + rows.noise, usual)[1]
        return within + dot(apart.mT, weights * apart), (weights * noise).sum(-2)

    def _given_labels(
        self, rows: PriorRows, covariance: Array, labels: Labels, weights: Array, shares: Array
    ) -> tuple[Array, ...]:
        """Returns the fields of `Conditioned` from the posterior on."""
        assert self.likelihood
        xp, mask, means = namespace(covariance), weights > 0, rows.means[..., 0]
        variances = constant(xp.diagonal(covariance, axis1=-2, axis2=-1) + rows.noise)
        values, extra = self.likelihood.site(constant(means), variances, labels)
        residuals, counted = constant(residuals_of(self.likelihood, labels, values, means)), mask
        if self.likelihood.has_extra_zeros:
            counted = mask & (labels.values != 0)

        # A level far outside the prior is taken from the support set, at a cost in evidence.
        level = xp.clip(0.0, *middle_values(residuals, counted))
        surprise = xp.abs(level) / xp.sqrt(
            middle_values(variances + extra, counted)[0] + self.least_noise
        )
        excess = xp.clip(surprise / self.limit, 1, 1e4)
        shifts, scales = level * (1 - excess**-4), xp.ones_like(level)
        costs = (self.limit**2 / 2 * (1 - excess**-6) + 2 * xp.log(excess))[..., 0]
        log_shares, limits = log_softmax(shares) - costs, xp.full(means.shape[-2:-1], self.limit)

        if self.strange_share:
            wild = (slice(-1, None), slice(None))
            noise = (rows.noise + extra)[..., *wild]
            residuals = xp.where(counted, residuals[..., *wild], 0)[..., None]
            plain = given_numbers(covariance[..., *wild, :], residuals, noise, counted)
            count = xp.maximum(counted.sum(-1, keepdims=True), 1)
            scale = xp.maximum((plain.weights * residuals).sum(-2) / count, 1)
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
        """Repeats the last component, if there is one for strange tasks."""
        if not self.strange_share:
            return values
        count = values.shape[axis]
        return namespace(values).take(values, np.r_[:count, count - 1], axis=axis)

    def _linear_inputs(self, features: Array, x: Array) -> Array:
        direct, linear, _ = self.inputs(features, x)
        return _take(direct, linear) / math.sqrt(max(len(linear) / self.few_inputs, 1))

    def _rows(
        self, params: Any, features: Array, x: Array, summary: Array, informed: Array
    ) -> PriorRows:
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
        own, plain = params["kernel"], _take(direct, self.inputs(direct, direct)[2])
        relevance = self._positive(own["log_relevance"]) / max(plain.shape[-1], 1) ** 0.5
        slopes, smooth, rough = (relevance[..., at : at + 1, :] for at in range(3))
        time, loadings = _take(direct, self.time), _take(direct, self.outputs)
        return Points(
            plain * slopes,
            plain * smooth,
            plain * (self.roughness * rough),
            dot(features, params["basis"]),
            _bounded_factor(dot(features, params["amplitude"][..., None])),
            time * self._positive(own["log_decay"])[..., None, :] if self.time else time,
            _take(direct, self.tanimoto),
            _take(direct, self.groups),
            dot(loadings, own["loadings"]) if self.outputs else loadings,
        )

    def _covariance(self, params: Any, first: Points, second: Points) -> Array:
        total = self._summed(params, [term(first, second) for term in self.terms], 2)
        if not self.outputs:
            return total
        return total * dot(first.loadings, second.loadings.mT)[..., None, :, :]

    def _summed(self, params: Any, values: list[Array], axes: int) -> Array:
        """Weighs the terms' values for each component, on a new axis before their last `axes`."""
        scales, new = self._positive(params["log_scales"]), [None] * axes
        kept = [slice(None)] * axes
        return sum(
            term.variance * scales[..., at, *new] * value[..., None, *kept]
            for at, (term, value) in enumerate(zip(self.terms, values, strict=True))
        )

    def _positive(self, stored: Array) -> Array:
        return namespace(stored).exp(self.pace * stored)

    def _share(self, stored: Array) -> Array:
        """Returns a probability that starts at 5% and stays short of 1."""
        return 0.98 * special(stored).expit(self.pace * stored - 3)


@functools.lru_cache(maxsize=256)
def _others(width: int, *taken: Columns) -> tuple[int, ...]:
    return tuple(sorted(set(range(width)).difference(*filter(None, taken))))


def _take(x: Array, columns: Columns) -> Array:
    """Takes columns. A run of them is sliced, which is far quicker to compile than a gather."""
    first, count = (columns[0], len(columns)) if columns else (0, 0)
    is_run = not columns or columns == tuple(range(first, first + count))
    return x[..., first : first + count] if is_run else x[..., np.array(columns)]


def _bounded_factor(logarithm: Array) -> Array:
    """Returns about exp(logarithm), but within e^±2, so that a strange row gets no wild factor."""
    xp = namespace(logarithm)
    return xp.exp(2 * xp.tanh(logarithm / 2))
