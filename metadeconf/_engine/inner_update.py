"""Which weights an inner step moves, and how far."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metadeconf._engine.speed.low_rank import is_change
from metadeconf.base.learner import InnerLoop, Learner
from metadeconf.base.weight_names import HEAD, MODEL, Named, by_name, in_model, is_under

# Gradient entries below this are nudged away from 0. It is too small to change a step, and large
# enough that its square is a normal float32.
_ALMOST_ZERO = 1e-15


def full_names(pattern: str) -> list[str]:
    """Returns the patterns of full weight names that an entry of `not_adapted` may mean.

    The entry is a path inside the model, which may already have "model/" in front.
    """
    return [in_model([pattern]), *[pattern] * pattern.startswith(f"{MODEL}/")]


def adaptable_weights(learner: Learner, params: Any) -> Named:
    """Returns the weights that may adapt: all that no `not_adapted` setting or hook excludes."""
    excluded = [full for name in learner.inner.not_adapted for full in full_names(name)]
    for _, part, part_params in learner.regularizers_with(params):
        excluded += part.not_adapted(part_params)
    named = by_name(params["weights"])
    return {name: weight for name, weight in named.items() if not is_under(name, excluded)}


def fixed_rates(inner: InnerLoop, names: Iterable[str]) -> dict[str, float]:
    """Returns each weight's inner rate.

    With an inner optimizer, which has a rate of its own, these are factors of 1.
    """
    rate = 1.0 if inner.learning_rate is None else inner.learning_rate
    head_rate = rate if inner.head_learning_rate is None else inner.head_learning_rate
    return {name: head_rate if is_under(name, [HEAD]) else rate for name in names}


def init_step_rates(inner: InnerLoop, fast: Named) -> Named | None:
    """Returns the initial learned rates `[steps]` of each fast weight, or None if none are learned.

    These per-layer, per-step rates are those of MAML++ (Antoniou et al., ICLR 2019).
    """
    if not inner.learn_rates:
        return None
    return {
        name: jnp.full(inner.steps, rate, fast[name].dtype)
        for name, rate in fixed_rates(inner, fast).items()
    }


class InnerUpdate:
    """Turns inner gradients into steps, by plain gradient descent or with the inner optimizer."""

    def __init__(self, learner: Learner, params: Any) -> None:
        self._learner, self._params = learner, params
        optimizer = learner.inner.optimizer
        self._optimizer = optimizer and optax.with_extra_args_support(optimizer)

    def init(self, fast: Named) -> Any:
        """Returns the inner optimizer's state for a new task, or None without an optimizer."""
        return self._optimizer and self._optimizer.init(fast)

    def apply(
        self,
        fast: Named,
        optimizer_state: Any,
        gradient: Named,
        step: jax.Array,
        loss: jax.Array,
        loss_of: Callable[[Named], jax.Array],
    ) -> tuple[Named, Any]:
        """Returns the fast weights and the optimizer's state after one step.

        `loss` and `loss_of` are for optimizers that need the loss, such as those with a line
        search.
        """
        rates = self._rates(fast, step)
        if self._optimizer is None:
            moved = {name: _descend(fast[name], gradient[name], rates[name], step) for name in fast}
            return moved, optimizer_state
        update = functools.partial(
            self._optimizer.update,
            state=optimizer_state,
            params=fast,
            value=loss,
            grad=gradient,
            value_fn=loss_of,
        )
        if self._learner.inner.first_order:
            updates, optimizer_state = jax.lax.stop_gradient(update(gradient))
        else:
            updates, optimizer_state = _with_finite_derivative(update, gradient)
        steps = {name: rates[name] * updates[name] for name in fast}
        return dict(optax.apply_updates(fast, steps)), optimizer_state

    def _rates(self, fast: Named, step: jax.Array) -> Named:
        """Returns each fast weight's rate at this step, after the backbone has adjusted it."""
        inner, learned = self._learner.inner, self._params["rates"]
        if learned is None:
            rates = fixed_rates(inner, fast)
        else:  # Further steps at test time keep the last rate.
            rates = {name: learned[name][jnp.minimum(step, inner.steps - 1)] for name in fast}
        return self._learner.backbone.rates(self._params["parts"][0], rates)


def _descend(weight: Any, gradient: Any, rate: Any, step: jax.Array) -> Any:
    """Takes one gradient descent step on a weight, or on the low-rank `Change` in its place."""
    if is_change(weight):
        return weight.after_step(step, rate, gradient)
    return (weight - jnp.asarray(rate, weight.dtype) * gradient).astype(weight.dtype)


def _with_finite_derivative(update: Callable[[Named], Any], gradient: Named) -> Any:
    """Returns `update(gradient)`, with its derivative taken where no entry is exactly 0.

    Optimizers like Adam take the root of a squared gradient, whose derivative at 0 is NaN. So the
    value comes from the true gradient, and the derivative from a slightly nudged one.
    """

    def nudge(leaf: jax.Array) -> jax.Array:
        return leaf + jnp.where(jnp.abs(leaf) < _ALMOST_ZERO, 2 * _ALMOST_ZERO, 0)

    def graft(value: jax.Array, nearby: jax.Array) -> jax.Array:
        if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            return value
        return jax.lax.stop_gradient(value) + (nearby - jax.lax.stop_gradient(nearby))

    return jax.tree.map(graft, update(gradient), update(jax.tree.map(nudge, gradient)))
