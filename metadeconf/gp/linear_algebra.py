"""Factors and solves that never hand the CPU's LAPACK a batch of matrices.

jaxlib shares a batch among its thread pool, and waits for it on one of that pool's threads. Once
every thread waits so, the process hangs; on two cores, two solves at once are enough. So under
`vmap` these functions loop on a CPU, and so do their derivatives.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import solve_triangular

from metadeconf.base.sequential import map_in_turn


@jax.custom_jvp
def whitener(matrix: jax.Array) -> jax.Array:
    """Inverts the lower Cholesky factor of a matrix. Unlike JAX's own, it cannot hang under `vmap`.

    Args:
        matrix: A symmetric, positive definite matrix.

    Returns:
        `W`, such that `W @ matrix @ W.T` is the identity.

    Example:
        >>> import metadeconf as md
        >>> import jax.numpy as jnp
        >>> md.whitener(4 * jnp.eye(1)).tolist()
        [[0.5]]
    """
    return _unbatched_on_cpu(_inverse_factor, matrix)


@whitener.defjvp
def _whitener_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Returns `whitener`'s value and its forward-mode derivative.

    It follows Murray, "Differentiation of the Cholesky decomposition", 2016.
    """
    root = whitener(*primals)
    with jax.default_matmul_precision("highest"):
        change = root @ (tangents[0] + tangents[0].T) @ root.T / 2
        lower_half = jnp.tril(change) - jnp.eye(len(root), dtype=root.dtype) * change / 2
        return root, -lower_half @ root


def solve_symmetric(matrix: jax.Array, right: jax.Array) -> jax.Array:
    """Solves a symmetric linear system. Unlike JAX's own, it cannot hang under `vmap`.

    It uses LU, which survives where rounding leaves the matrix short of positive definite.

    Args:
        matrix: A symmetric matrix.
        right: The right-hand side.

    Returns:
        `x`, such that `matrix @ x` is `right`.

    Example:
        >>> import metadeconf as md
        >>> import jax.numpy as jnp
        >>> md.solve_symmetric(2 * jnp.eye(2), jnp.ones(2)).tolist()
        [0.5, 0.5]
    """

    def solver(_: object, side: jax.Array) -> jax.Array:
        return _unbatched_on_cpu(jnp.linalg.solve, matrix, side)

    product = functools.partial(matrix.dot, precision="highest")
    return jax.lax.custom_linear_solve(product, right, solver, symmetric=True)


def _inverse_factor(matrix: jax.Array) -> jax.Array:
    """Inverts the lower Cholesky factor of one matrix, with JAX's own routines."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True)


def _unbatched_on_cpu(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Calls `function` such that, on a CPU, `vmap` loops over the batch instead of batching it."""
    looping = custom_vmap(function)

    @looping.def_vmap
    def loop(size: int, batched: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        stacks = {index: array for index, array in enumerate(arrays) if batched[index]}
        common = {index: array for index, array in enumerate(arrays) if not batched[index]}

        def one_entry(common: dict[int, jax.Array], entry: dict[int, jax.Array]) -> jax.Array:
            return looping(*map((common | entry).get, range(len(batched))))

        return map_in_turn(one_entry, common, stacks), True

    return jax.lax.platform_dependent(*arrays, cpu=looping, default=function)
