"""Predicts with a trained task prior in NumPy, so that serving it needs no JAX.

The task prior is a meta-learned mixture of Gaussian processes on a small network's features. Its
mathematics is in `gp.prior`, and `network_training` trains it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.base import Predictor, dense_labels
from metadeconf.auto.predictors.ensembles import MANY_SUPPORT_ROWS
from metadeconf.base.errors import InputError
from metadeconf.gp.arrays import sigmoid
from metadeconf.gp.distributions import Categorical, Distribution
from metadeconf.gp.prior import Conditioned, Prior

# Queries are predicted in pieces of about this many pairs of a query and a support row. It is a
# round limit on memory.
_PAIRS_AT_ONCE = 1_000_000


class Surprise(NamedTuple):
    """How far the support labels lie from what the prior expects, in standard deviations.

    Attributes:
        labels: `[tasks, rows]`, for each label.
        tasks: `[tasks]`, for each task as a whole.
    """

    labels: np.ndarray
    tasks: np.ndarray


@dataclasses.dataclass(frozen=True)
class ServedPrior(Predictor):
    """A trained task prior with its network, or an ensemble of them that runs in one pass.

    In an ensemble, each array starts with the axes `[members, 1]`.

    Attributes:
        prior, params: The prior's settings, and its learned parameters.
        layers: The network's dense layers, each a `kernel` and a `bias`. SiLU follows each.
        ways: The number of classes, or None for numbers.
        many_rows: Beyond this many support rows, only the first member predicts, and its
            approximate inference takes only one sweep over the rows.
    """

    prior: Prior
    params: dict[str, Any]
    layers: list[dict[str, np.ndarray]]
    ways: int | None
    many_rows: int = MANY_SUPPORT_ROWS

    @classmethod
    def of_members(cls, members: Sequence["ServedPrior"]) -> "ServedPrior":
        """Stacks priors into an ensemble, which on a small task is nearly as quick as one."""
        first = members[0]
        trees = ([member.params, member.layers] for member in members)
        params, layers = _tree_map(lambda *arrays: np.stack(arrays)[:, None], *trees)
        return dataclasses.replace(first, params=params, layers=layers)

    def member(self, place: int) -> "ServedPrior":
        """Returns the ensemble's member with the index `place`."""
        params, layers = _tree_map(lambda array: array[place, 0], [self.params, self.layers])
        return dataclasses.replace(self, params=params, layers=layers)

    @property
    def visible(self) -> int:
        """The number of inputs that the network reads. `Preparation.hidden` columns follow them."""
        return self.layers[0]["kernel"].shape[-2]

    def predict(self, episodes: Episodes) -> Distribution:
        if self._member_count and self._is_large(episodes.support):
            return self._first_member.predict(episodes)
        prior, posterior = self._conditioned(episodes.support)
        pairs = episodes.support.mask.shape[1] * episodes.query.mask.shape[1]
        pieces = np.array_split(episodes.query.x, pairs // _PAIRS_AT_ONCE + 1, axis=1)
        parts = [self._predicted(prior, posterior, piece) for piece in pieces]
        join = functools.partial(np.concatenate, axis=-2 if self.ways else -1)
        distribution = parts[0].combined(parts, join) if len(parts) > 1 else parts[0]
        members = list(map(distribution.for_tasks, range(self._member_count)))
        return distribution.pooled(members) if members else distribution  # type: ignore[arg-type]

    def surprise(self, support: Rows) -> Surprise:
        """Returns the first member's `Surprise`, averaged over its posterior's components."""
        posterior = self._first_member._conditioned(support)[1]
        mean = (np.exp(posterior.log_weights)[..., None] * posterior.surprise).sum(1)
        return Surprise(mean[:, :-1], mean[:, -1])

    def covariance(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first member's `Prior.covariance`."""
        first = self._first_member
        prior, posterior = first._conditioned(episodes.support)
        return prior.covariance(
            first.params, posterior, *first._features_and_inputs(episodes.query.x)
        )

    def with_ways(self, ways: int) -> Predictor:
        raise InputError(too_many_classes("task_prior", ways, self.ways))

    @property
    def _member_count(self) -> int:
        """The size of the ensemble, or 0 for a single prior."""
        kernel = self.layers[0]["kernel"]
        return len(kernel) if kernel.ndim > 2 else 0

    @functools.cached_property
    def _first_member(self) -> "ServedPrior":
        return self.member(0) if self._member_count else self

    def _predicted(self, prior: Prior, posterior: Conditioned, x: np.ndarray) -> Distribution:
        """Returns the predictive distribution at the query inputs `x`, for each member."""
        arguments = (self.params, posterior, *self._features_and_inputs(x))
        if self.ways:
            return Categorical(np.exp(prior.class_log_probabilities(*arguments)).sum(-3))
        return prior.predictive(*arguments)

    def _is_large(self, support: Rows) -> bool:
        return support.mask.sum(1).max() > self.many_rows

    def _conditioned(self, support: Rows) -> tuple[Prior, Conditioned]:
        """Returns the prior with the settings that this support set needs, and its posterior."""
        prior, x = self.prior, support.x
        if support.sides is not None and not prior.bound:  # Training had no bounds.
            prior = dataclasses.replace(prior, bound=(x.shape[-1],))
            x = np.concatenate([x, support.sides], axis=-1)
        if self._is_large(support):
            prior = dataclasses.replace(
                prior, propagation=dataclasses.replace(prior.propagation, sweeps=1)
            )
        y, shares = map(self._for_members, (dense_labels(support.y, self.ways), support.shares))
        return prior, prior.condition(self.params, *self._features_and_inputs(x), y, shares)

    def _features_and_inputs(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the network's features of `x`, and `x` itself, for each member."""
        x = self._for_members(x.astype(float))
        features = x[..., : self.visible]
        for layer in self.layers:
            features = features @ layer["kernel"] + layer["bias"][..., None, :]
            features *= sigmoid(features)
        return features, x

    def _for_members(self, values: np.ndarray) -> np.ndarray:
        """Broadcasts an array along a new first axis of members, if this is an ensemble."""
        return (
            np.broadcast_to(values, (self._member_count, *values.shape))
            if self._member_count
            else values
        )


def _tree_map(function: Callable[..., np.ndarray], *trees: Any) -> Any:
    """Does what `jax.tree.map` does, for dicts and lists."""
    if isinstance(trees[0], dict):
        return {key: _tree_map(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], list):
        return [_tree_map(function, *items) for items in zip(*trees, strict=True)]
    return function(*trees)


def too_many_classes(method: str, ways: int, fitted: int | None) -> str:
    """Returns the error message for a support set with more classes than a method can take."""
    return (
        f"The support set has {ways} classes, and {method} was fitted for {fitted}; fit with "
        f"--ways={ways}, or with --method=protonet."
    )
