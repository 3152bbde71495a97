"""A trained task prior, which NumPy serves."""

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

# A task's queries are predicted in pieces with this many pairs of a query and a support row.
_PAIRS_AT_ONCE = 1_000_000


class Surprise(NamedTuple):
    """Says how many standard deviations from the expected each support label `[tasks, rows]` lies,
    and each task as a whole `[tasks]`."""

    labels: np.ndarray
    tasks: np.ndarray


@dataclasses.dataclass(frozen=True)
class ServedPrior(Predictor):
    """Holds a task prior and its network. In an ensemble, each array starts with `[members, 1]`.

    Attributes:
        layers: The network's dense layers, each a `kernel` and a `bias`. SiLU follows each.
        many_rows: Beyond this many support rows, one sweep and one member are enough.
    """

    prior: Prior
    params: dict[str, Any]
    layers: list[dict[str, np.ndarray]]
    ways: int | None
    many_rows: int = MANY_SUPPORT_ROWS

    @classmethod
    def of_members(cls, members: Sequence["ServedPrior"]) -> "ServedPrior":
        """Returns their ensemble. On a small task it is nearly as quick as one of them."""
        first = members[0]
        trees = ([member.params, member.layers] for member in members)
        params, layers = _mapped(lambda *arrays: np.stack(arrays)[:, None], *trees)
        return dataclasses.replace(first, params=params, layers=layers)

    def member(self, place: int) -> "ServedPrior":
        params, layers = _mapped(lambda array: array[place, 0], [self.params, self.layers])
        return dataclasses.replace(self, params=params, layers=layers)

    @property
    def visible(self) -> int:
        """Tells how many inputs come before those that the network does not see."""
        return self.layers[0]["kernel"].shape[-2]

    def predict(self, episodes: Episodes) -> Distribution:
        if self._members and self._is_large(episodes.support):
            return self._first.predict(episodes)
        prior, known = self._conditioned(episodes.support)
        pairs = episodes.support.mask.shape[1] * episodes.query.mask.shape[1]
        pieces = np.array_split(episodes.query.x, pairs // _PAIRS_AT_ONCE + 1, axis=1)
        parts = [self._predicted(prior, known, piece) for piece in pieces]
        join = functools.partial(np.concatenate, axis=-2 if self.ways else -1)
        made = parts[0].combined(parts, join) if len(parts) > 1 else parts[0]
        members = list(map(made.for_tasks, range(self._members)))
        return made.pooled(members) if members else made  # type: ignore[arg-type]

    def surprise(self, support: Rows) -> Surprise:
        known = self._first._conditioned(support)[1]
        mean = (np.exp(known.log_weights)[..., None] * known.surprise).sum(1)
        return Surprise(mean[:, :-1], mean[:, -1])

    def covariance(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first member's `Prior.covariance`."""
        first = self._first
        prior, known = first._conditioned(episodes.support)
        return prior.covariance(first.params, known, *first._features_and_inputs(episodes.query.x))

    def with_ways(self, ways: int) -> Predictor:
        raise InputError(too_many_classes("task_prior", ways, self.ways))

    @property
    def _members(self) -> int:
        """Tells the size of an ensemble, and 0 for a single prior."""
        kernel = self.layers[0]["kernel"]
        return len(kernel) if kernel.ndim > 2 else 0

    @functools.cached_property
    def _first(self) -> "ServedPrior":
        return self.member(0) if self._members else self

    def _predicted(self, prior: Prior, known: Conditioned, x: np.ndarray) -> Distribution:
        asked = (self.params, known, *self._features_and_inputs(x))
        if self.ways:
            return Categorical(np.exp(prior.class_log_probabilities(*asked)).sum(-3))
        return prior.predictive(*asked)

    def _is_large(self, support: Rows) -> bool:
        return support.mask.sum(1).max() > self.many_rows

    def _conditioned(self, support: Rows) -> tuple[Prior, Conditioned]:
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
        x = self._for_members(x.astype(float))
        features = x[..., : self.visible]
        for layer in self.layers:
            features = features @ layer["kernel"] + layer["bias"][..., None, :]
            features *= sigmoid(features)
        return features, x

    def _for_members(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, (self._members, *values.shape)) if self._members else values


def _mapped(function: Callable[..., np.ndarray], *trees: Any) -> Any:
    """Does what `jax.tree.map` does, for dicts and lists."""
    if isinstance(trees[0], dict):
        return {key: _mapped(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], list):
        return [_mapped(function, *items) for items in zip(*trees, strict=True)]
    return function(*trees)


def too_many_classes(method: str, ways: int, fitted: int | None) -> str:
    return (
        f"The support set has {ways} classes, and {method} was fitted for {fitted}; fit with "
        f"--ways={ways}, or with --method=protonet."
    )
