"""Array operations that work on both NumPy and JAX arrays.

JAX is imported only once a JAX array arrives, so that a stored model can predict without it.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy

Array: TypeAlias = Any
Carry = TypeVar("Carry")
# These two are rough crossover points, which affect only speed. From this many rows on, LAPACK's
# triangular inverse is quicker than NumPy's batched general one.
_LARGE_MATRIX = 48
# NumPy spends microseconds on each small matrix, so beyond this many, a loop over rows is quicker.
_MANY_MATRICES = 48
# `repeat` takes a smaller change for rounding error. It is a rule of thumb for standardised values.
_TOLERANCE = 1e-10
_NUMPY_TYPES = (np.ndarray, np.generic, float, int, type(None))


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
        if not isinstance(array, _NUMPY_TYPES):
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
    """Stops the gradient of a JAX array. A NumPy array is returned as it is."""
    if namespace(value) is np:
        return value
    import jax

    return jax.lax.stop_gradient(value)


def repeat(count: int, step: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Applies `step` to a tuple of arrays `count` times.

    JAX compiles the step only once. NumPy stops early once the arrays have converged.
    """
    if namespace(*carry) is np:  # type: ignore[misc]
        for _ in range(count):
            carry, before = step(carry), carry
            pairs = zip(carry, before, strict=True)  # type: ignore[call-overload]
            if all((abs(new - old) < _TOLERANCE).all() for new, old in pairs):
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
        return _invert_by_substitution(factors) if are_many else np.linalg.inv(factors)
    for index in np.ndindex(factors.shape[:-2]):
        factors[index] = scipy.linalg.lapack.dtrtri(factors[index], lower=True)[0]
    return factors


def _invert_by_substitution(factors: np.ndarray) -> np.ndarray:
    """Inverts lower triangular matrices by forward substitution, on all of them at once."""
    lower = np.ascontiguousarray(np.moveaxis(factors, (-2, -1), (0, 1)))
    inverse = np.zeros_like(lower)
    for row, values in enumerate(lower):
        inverse[row, :row] = -np.einsum("k...,kc...->c...", values[:row], inverse[:row, :row])
        inverse[row, row] = 1
        inverse[row, : row + 1] /= values[row]
    return np.ascontiguousarray(np.moveaxis(inverse, (0, 1), (-2, -1)))


def sigmoid(values: Array) -> Array:
    """Computes the logistic function by way of tanh.

    This is several times as quick as SciPy's, but its error is absolute, so tiny results lose their
    digits.
    """
    return 0.5 + 0.5 * namespace(values).tanh(0.5 * values)


def log_sum_exp(values: Array, axis: int) -> Array:
    """Computes log(sum(exp(values))) along an axis without overflow."""
    xp = namespace(values)
    largest = constant(values.max(axis, keepdims=True))
    return xp.log(xp.exp(values - largest).sum(axis)) + xp.squeeze(largest, axis)


def log_softmax(values: Array, axis: int = -1) -> Array:
    """Turns logits into log probabilities along an axis."""
    return values - namespace(values).expand_dims(log_sum_exp(values, axis), axis)


def middle_values(values: Array, mask: Array) -> tuple[Array, Array]:
    """Returns the lower and the upper median of the values that `mask` marks on the last axis.

    That axis is kept, with a length of 1. Both medians are 0 if no value is marked.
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
    """Returns the log density of N(mean, variance) at `values`."""
    xp = namespace(values, mean, variance)
    return -(xp.square(values - mean) / variance + xp.log(2 * np.pi * variance)) / 2
