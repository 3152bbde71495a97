"""Implicit MAML, which differentiates the optimum of the inner loop."""

import dataclasses
from collections.abc import Callable

import jax
import optax
from jax.scipy.sparse.linalg import cg

from metadeconf.base.errors import require_count, require_number
from metadeconf.base.parts import Backbone, LossAndMetric, Need
from metadeconf.base.weight_names import Named


@dataclasses.dataclass(frozen=True)
class Imaml(Backbone):
    """The backbone that `imaml` builds: a proximal inner loss, with an implicit meta-gradient."""

    strength: float
    solver_steps: int
    damping: float

    lacks = frozenset({Need.UNROLLING})
    works_by = "differentiates only the point where the inner steps end"

    def inner_penalty(self, params: None, start: Named, fast: Named) -> jax.Array:
        return self.strength / 2 * optax.tree.norm(optax.tree.sub(fast, start), squared=True)

    def outer_loss(
        self,
        start: Named,
        fast: Named,
        support_loss: Callable[[Named], jax.Array],
        score_query: Callable[[Named], LossAndMetric],
    ) -> LossAndMetric:
        def solve(hessian_product: Callable[[Named], Named], target: Named) -> Named:
            def damped(vector: Named) -> Named:
                return optax.tree.add_scale(hessian_product(vector), self.damping, vector)

            def iterate(product: Callable[[Named], Named], vector: Named) -> Named:
                return cg(product, vector, tol=1e-7, maxiter=self.solver_steps)[0]

            # `cg` alone cannot be transposed: its stopping rule is not linear in the target.
            return jax.lax.custom_linear_solve(damped, target, iterate, symmetric=True)

        # The inner steps have already found where the support gradient is 0, so `custom_root` only
        # supplies the implicit derivative.
        return score_query(
            jax.lax.custom_root(jax.grad(support_loss), fast, lambda _, found: found, solve)
        )


def imaml(strength: float = 1.0, *, solver_steps: int = 5, damping: float = 0.0) -> Backbone:
    """Adapts under a pull toward the initial weights, and differentiates the optimum itself.

    Memory does not grow with the inner steps. The meta-gradient is exact only once they converge.

    Args:
        strength: λ, in the pull λ‖φ − θ‖²/2. Keep it times the inner rate below 1.
        solver_steps: Conjugate-gradient steps, each of which costs a Hessian-vector product.
        damping: Added to the Hessian's diagonal in that solve, for a loss that is far from convex.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.ones((1, 1, 1)))  # One task: x = 0, y = 1.
        >>> model, inner = md.models.mlp(()), md.InnerLoop(steps=20, learning_rate=0.1)
        >>> learner = md.learner(model, md.regression(), backbone=md.imaml(2.0), inner=inner)
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> # The bias b starts at 0. It minimises (b - 1)² + 2b²/2, so it stops halfway to y.
        >>> round(md.predict(learner, adapted, rows.x[0]).item(), 2)
        0.5

    References:
        Rajeswaran, Finn, Kakade and Levine, "Meta-learning with implicit gradients", NeurIPS 2019.
    """
    require_number("iMAML's strength", strength, positive=True)
    require_count("solver_steps", solver_steps)
    require_number("damping", damping)
    return Imaml(float(strength), solver_steps, float(damping))
