"""The terms whose sum is the task prior's kernel. Each is one way in which tasks can differ."""

import abc
import dataclasses
from typing import NamedTuple

from metadeconf.base.codec import Stored
from metadeconf.gp.arrays import Array, constant, dot, namespace


class Points(NamedTuple):
    """The inputs of all kernel terms for a set of rows. Each field is `[..., rows, columns]`.

    Attributes:
        slopes, smooth, rough: The input columns, scaled by their learned relevance to the linear,
            the squared-exponential and the Matérn term.
        learned: Features from the network.
        amplitude: One column, which scales the nonlinear terms.
        time: The times, scaled by how quickly a task drifts.
        bits: A molecular fingerprint.
        levels: A code for the row's level in each further grouping, such as its product.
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
    """The base of a kernel term.

    Attributes:
        variance: The term's weight before training, for standardised labels. `Prior` applies it, so
            the methods here leave it out.
    """

    variance: float

    @abc.abstractmethod
    def __call__(self, first: Points, second: Points) -> Array:
        """Returns the covariances `[..., first rows, second rows]`."""

    def diagonal(self, rows: Points) -> Array:
        """Returns each row's variance, without the cost of the whole matrix."""
        return namespace(rows.amplitude).ones_like(rows.amplitude[..., 0])


class Intercept(Kernel):
    """The constant kernel, which gives each task a random intercept."""

    def __call__(self, first: Points, second: Points) -> Array:
        return self.diagonal(first)[..., None] * self.diagonal(second)[..., None, :]


@dataclasses.dataclass(frozen=True)
class Slopes(Kernel):
    """The linear kernel on one field of the `Points`, which gives each task random slopes."""

    field: str

    def __call__(self, first: Points, second: Points) -> Array:
        return dot(getattr(first, self.field), getattr(second, self.field).mT)

    def diagonal(self, rows: Points) -> Array:
        return (getattr(rows, self.field) ** 2).sum(-1)


@dataclasses.dataclass(frozen=True)
class SameLevel(Kernel):
    """A random effect that a task's rows share if they have the same level of a grouping.

    Attributes:
        grouping: The grouping's column in `Points.levels`.
    """

    grouping: int

    def __call__(self, first: Points, second: Points) -> Array:
        first_levels, second_levels = (rows.levels[..., self.grouping] for rows in (first, second))
        return (first_levels[..., None] == second_levels[..., None, :]).astype(first_levels.dtype)


class Stationary(Kernel):
    """The base of a term that is a correlation between two rows, times their amplitudes."""

    @abc.abstractmethod
    def correlation(self, first: Points, second: Points) -> Array:
        """Returns the correlations `[..., first rows, second rows]`, which fall with distance."""

    def __call__(self, first: Points, second: Points) -> Array:
        return first.amplitude * second.amplitude.mT * self.correlation(first, second)

    def diagonal(self, rows: Points) -> Array:
        return rows.amplitude[..., 0] ** 2


class SquaredExponential(Stationary):
    """The squared-exponential (RBF) kernel, for smooth differences between tasks."""

    def correlation(self, first: Points, second: Points) -> Array:
        return namespace(first.smooth).exp(-_centred_distances(first.smooth, second.smooth) / 2)


class Matern32(Stationary):
    """The Matérn-3/2 kernel, for rougher differences between tasks."""

    def correlation(self, first: Points, second: Points) -> Array:
        xp = namespace(first.rough)
        # The small constant keeps the root's derivative finite where two rows are the same.
        distances = xp.sqrt(_centred_distances(first.rough, second.rough) + 1e-12)
        return (1 + distances) * xp.exp(-distances)


class Drift(Stationary):
    """The exponential kernel on time, by which a task drifts as an Ornstein-Uhlenbeck process."""

    def correlation(self, first: Points, second: Points) -> Array:
        xp = namespace(first.time)
        return xp.exp(-xp.abs(first.time[..., None, :] - second.time[..., None, :, :]).sum(-1))


class Tanimoto(Stationary):
    """The Tanimoto kernel on molecular fingerprints."""

    def correlation(self, first: Points, second: Points) -> Array:
        return tanimoto(first.bits, second.bits)


def _centred_distances(first: Array, second: Array) -> Array:
    """Returns `squared_distances`, after moving the origin to the first row of `second`.

    Distances are the same from any origin, and one among the rows loses the fewest digits.
    """
    origin = constant(second[..., :1, :].sum(-2, keepdims=True))
    return squared_distances(first - origin, second - origin)


def squared_distances(first: Array, second: Array) -> Array:
    """Returns the squared distance between each row of `first` and each row of `second`."""
    lengths = (first**2).sum(-1)[..., None] + (second**2).sum(-1)[..., None, :]
    return namespace(first).maximum(lengths - 2 * dot(first, second.mT), 0)


def tanimoto(first: Array, second: Array) -> Array:
    """Returns the Tanimoto (Jaccard) similarity of each pair of rows, or 0 for two empty rows.

    For binary fingerprints, that is the number of bits set in both over the number set in either.
    """
    shared = dot(first, second.mT)
    either = (first**2).sum(-1)[..., None] + (second**2).sum(-1)[..., None, :] - shared
    return shared / namespace(shared).where(either > 0, either, 1)
