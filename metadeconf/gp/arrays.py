"""The few operations that NumPy and JAX spell differently. JAX is imported only for its arrays."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy

Array: TypeAlias = Any
Carry = TypeVar("Carry")
# From this size on, LAPACK's triangular inverse is quicker than NumPy's batched general one.
_LARGE_MATRIX = 48
# NumPy spends microseconds on each small matrix, so from this many on, a loop over rows is quicker.
_MANY_MATRICES = 48
# What a step may change by rounding alone, on a standardised scale.
_SETTLED = 1e-10
_NUMPY = (np.ndarray, np.generic, float, int, type(None))


def namespace(*arrays: Array) -> Any:
    """Returns `jax.numpy` if any of the arrays belongs to JAX, and otherwise `numpy`.

    Args:
        arrays: Arrays of either library, or plain numbers.

    Example:
        >>> import numpy as np, metadeconf as md
        >>> md.likelihoods.namespace(np.ones(2)) is np
        True
    """
    for array in arrays:
        if not isinstance(array, _NUMPY):
            return array.__array_namespace__()
    return np


def special(*arrays: Array) -> Any:
    """Returns the module of special functions, such as `ndtr` and `gammaln`, for these arrays."""
    if namespace(*arrays) is np:
        return scipy.special
    import jax.scipy.special

    return jax.scipy.special


def dot(first: Array, second: Array) -> Array:
    """Multiplies matrices in full precision, which accelerators do not use by default."""
    xp = namespace(first, second)
    return first @ second if xp is np else xp.matmul(first, second, precision="highest")


def constant(value: Array) -> Array:
    """Returns the same value, through which no gradient passes."""
    if namespace(value) is np:
        return value
    import jax

    return jax.lax.stop_gradient(value)


def repeat(count: int, step: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Applies `step` to a tuple of arrays `count` times. JAX compiles the step only once, and
    NumPy stops once nothing changes."""
    if namespace(*carry) is np:  # type: ignore[misc]
        for _ in range(count):
            carry, before = step(carry), carry
            pairs = zip(carry, before, strict=True)  # type: ignore[call-overload]
            if all((abs(new - old) < _SETTLED).all() for new, old in pairs):
                break
        return carry
    import jax

    return jax.lax.fori_loop(0, count, lambda _, carry: step(carry), carry)


def inverse_factor(matrices: Array) -> Array:
    """Inverts the lower Cholesky factor of each matrix on the last two axes."""
    xp = namespace(matrices)
    if xp is not np:
        from metadeconf.gp.linear_algebra import whitener

        return xp.vectorize(whitener, signature="(n,n)->(n,n)")(matrices)
    factors = np.linalg.cholesky(matrices)
    if factors.shape[-1] < _LARGE_MATRIX:
        are_many = math.prod(factors.shape[:-2]) > _MANY_MATRICES
        return _substituted(factors) if are_many else np.linalg.inv(factors)
    for place in np.ndindex(factors.shape[:-2]):
        factors[place] = scipy.linalg.lapack.dtrtri(factors[place], lower=True)[0]
    return factors


def _substituted(factors: np.ndarray) -> np.ndarray:
    """Inverts lower triangular matrices by forward substitution, on all of them at once."""
    lower = np.ascontiguousarray(np.moveaxis(factors, (-2, -1), (0, 1)))
    inverse = np.zeros_like(lower)
    for row, values in enumerate(lower):
        inverse[row, :row] = -np.einsum("k...,kc...->c...", values[:row], inverse[:row, :row])
        inverse[row, row] = 1
        inverse[row, : row + 1] /= values[row]
    return np.ascontiguousarray(np.moveaxis(inverse, (0, 1), (-2, -1)))


def sigmoid(values: Array) -> Array:
    """Is several times as quick as SciPy's, but exact only to a fixed number of decimals."""
    return 0.5 + 0.5 * namespace(values).tanh(0.5 * values)


def log_sum_exp(values: Array, axis: int) -> Array:
    xp = namespace(values)
    largest = constant(values.max(axis, keepdims=True))
    return xp.log(xp.exp(values - largest).sum(axis)) + xp.squeeze(largest, axis)


def log_softmax(values: Array, axis: int = -1) -> Array:
    return values - namespace(values).expand_dims(log_sum_exp(values, axis), axis)


def middle_values(values: Array, mask: Array) -> tuple[Array, Array]:
    """Returns the lower and the upper median of the marked values on the last axis, which is kept.

    Both are 0 if no value is marked.
    """
    xp = namespace(values, mask)
    count = xp.broadcast_to(mask, values.shape).sum(-1, keepdims=True)
    ranked, ranks = xp.sort(xp.where(mask, values, np.inf), axis=-1), xp.arange(values.shape[-1])
    lower, upper = (
        xp.where((ranks == rank) & (count > 0), ranked, 0).sum(-1, keepdims=True)
        for rank in ((count - 1) // 2, count // 2)
    )
    return lower, upper


def normal_log_density(values: Array, mean: Array, variance: Array) -> Array:
    xp = namespace(values, mean, variance)
    return -(xp.square(values - mean) / variance + xp.log(2 * np.pi * variance)) / 2
