"""The terms of a kernel, which add up. Each is a way in which one task can differ from others."""

import abc
import dataclasses
from typing import NamedTuple

from metadeconf.base.codec import Stored
from metadeconf.gp.arrays import Array, constant, dot, namespace


class Points(NamedTuple):
    """Holds all that a kernel reads of some rows. Each field is `[..., rows, columns]`.

    Attributes:
        slopes, smooth, rough: The plain inputs, each scaled by its relevance to that term.
        learned: Features from the network.
        amplitude: One column, which scales the nonlinear terms.
        time: The times, scaled by how quickly a task drifts.
        bits: A molecular fingerprint.
        levels: A code for the row's level in each further grouping.
        loadings: How the row's target draws on the processes that several targets share.
    """

    slopes: Array
    smooth: Array
    rough: Array
    learned: Array
    amplitude: Array
    time: Array
    bits: Array
    levels: Array
    loadings: Array


@dataclasses.dataclass(frozen=True)
class Kernel(Stored, abc.ABC):
    """Is the base of a term. `variance` is its weight before training, for standardised labels."""

    variance: float

    @abc.abstractmethod
    def __call__(self, first: Points, second: Points) -> Array:
        """Returns the covariances `[..., first rows, second rows]`."""

    def diagonal(self, rows: Points) -> Array:
        """Returns each row's own variance, without the cost of the whole matrix."""
        return namespace(rows.amplitude).ones_like(rows.amplitude[..., 0])


class Intercept(Kernel):
    """Each task has a level of its own."""

    def __call__(self, first: Points, second: Points) -> Array:
        return self.diagonal(first)[..., None] * self.diagonal(second)[..., None, :]


@dataclasses.dataclass(frozen=True)
class Slopes(Kernel):
    """Each task has its own slopes on one field of the `Points`."""

    field: str

    def __call__(self, first: Points, second: Points) -> Array:
        return dot(getattr(first, self.field), getattr(second, self.field).mT)

    def diagonal(self, rows: Points) -> Array:
        return (getattr(rows, self.field) ** 2).sum(-1)


@dataclasses.dataclass(frozen=True)
class SameLevel(Kernel):
    """A task's rows that share a level of one further grouping share an effect."""

    grouping: int

    def __call__(self, first: Points, second: Points) -> Array:
        ours, theirs = (rows.levels[..., self.grouping] for rows in (first, second))
        return (ours[..., None] == theirs[..., None, :]).astype(ours.dtype)


class Stationary(Kernel):
    """Is the base of a term whose correlation falls with a distance, times the rows' amplitudes."""

    @abc.abstractmethod
    def correlation(self, first: Points, second: Points) -> Array: ...

    def __call__(self, first: Points, second: Points) -> Array:
        return first.amplitude * second.amplitude.mT * self.correlation(first, second)

    def diagonal(self, rows: Points) -> Array:
        return rows.amplitude[..., 0] ** 2


class SquaredExponential(Stationary):
    def correlation(self, first: Points, second: Points) -> Array:
        return namespace(first.smooth).exp(-_centred_distances(first.smooth, second.smooth) / 2)


class Matern32(Stationary):
    def correlation(self, first: Points, second: Points) -> Array:
        xp = namespace(first.rough)
        # The small constant keeps the root's derivative finite where two rows are the same.
        distances = xp.sqrt(_centred_distances(first.rough, second.rough) + 1e-12)
        return (1 + distances) * xp.exp(-distances)


class Drift(Stationary):
    """A task wanders in time, as an Ornstein-Uhlenbeck process does."""

    def correlation(self, first: Points, second: Points) -> Array:
        xp = namespace(first.time)
        return xp.exp(-xp.abs(first.time[..., None, :] - second.time[..., None, :, :]).sum(-1))


class Tanimoto(Stationary):
    def correlation(self, first: Points, second: Points) -> Array:
        return tanimoto(first.bits, second.bits)


def _centred_distances(first: Array, second: Array) -> Array:
    # Distances are the same from any origin, and one among the rows loses the fewest digits.
    origin = constant(second[..., :1, :].sum(-2, keepdims=True))
    return squared_distances(first - origin, second - origin)


def squared_distances(first: Array, second: Array) -> Array:
    """Returns the squared distance between each row of `first` and each row of `second`."""
    lengths = (first**2).sum(-1)[..., None] + (second**2).sum(-1)[..., None, :]
    return namespace(first).maximum(lengths - 2 * dot(first, second.mT), 0)


def tanimoto(first: Array, second: Array) -> Array:
    """Returns the shared bits over all bits for each pair of rows, or 0 for two empty ones."""
    shared = dot(first, second.mT)
    either = (first**2).sum(-1)[..., None] + (second**2).sum(-1)[..., None, :] - shared
    return shared / namespace(shared).where(either > 0, either, 1)
