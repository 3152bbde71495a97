"""The inner loop, written once and for one task. Training and prediction both run it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.episodes import Episodes, Rows
from metadeconf.forward import forward, score_rows
from metadeconf.parts import Pass
from metadeconf.settings import Learner
from metadeconf.state import Adapted, State


def adapt_task(
    learner: Learner, state: State, support: Rows, key: jax.Array, steps: int
) -> Adapted:
    """Adapts at test time, and keeps no history."""
    descent_key, moments_key = jax.random.split(key)
    adapted, _ = _descend(learner, state, support, Pass("support", False, descent_key), steps)
    return _ready_for_queries(learner, adapted, support, Pass("support", False, moments_key))


def task_loss(
    learner: Learner, state: State, task: Episodes, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One task's outer loss (Eqs. 4 and 6), and its query metric after the last step."""
    inner = learner.inner
    rewrite_key, support_key, query_key = jax.random.split(key, 3)
    for index, part in enumerate(learner.regularizers):
        task = part.rewrite_task(jax.random.fold_in(rewrite_key, index), task)

    def score_query(adapted: Adapted, step: Any) -> tuple[jax.Array, jax.Array]:
        moments_key, pass_key = jax.random.split(jax.random.fold_in(query_key, step))
        ready = _ready_for_queries(
            learner, adapted, task.support, Pass("support", True, moments_key)
        )
        return score_rows(learner, ready, task.query, Pass("query", True, pass_key))

    context = Pass("support", True, support_key)
    if inner.step_weights is None:
        adapted, _ = _descend(learner, state, task.support, context, inner.steps)
        return score_query(adapted, max(inner.steps - 1, 0))

    _, (losses, metrics) = _descend(learner, state, task.support, context, inner.steps, score_query)
    weights = inner.step_weights
    values = weights(state.step, inner.steps) if callable(weights) else weights
    return jnp.dot(jnp.asarray(values, losses.dtype), losses), metrics[-1]


def _descend(
    learner: Learner,
    state: State,
    support: Rows,
    context: Pass,
    steps: int,
    after_step: Callable[[Adapted, jax.Array], Any] = lambda adapted, step: None,
) -> tuple[Adapted, Any]:
    """Takes gradient steps on the support set, and stacks what `after_step` returns."""
    fast = learner.backbone.start(state.params["parts"][0], state.params["weights"])
    start = Adapted(state.params, state.constants, fast, None, state.signature)

    def advance(fast: Any, step: Any) -> tuple[Any, Any]:
        fast = _inner_step(learner, start.replace(fast=fast), support, context.fold_in(step))
        return fast, after_step(start.replace(fast=fast), step)

    body = jax.checkpoint(advance, prevent_cse=False) if learner.inner.remat else advance
    fast, observed = jax.lax.scan(body, fast, jnp.arange(steps))
    return start.replace(fast=fast), observed


def _inner_step(learner: Learner, adapted: Adapted, support: Rows, context: Pass) -> Any:
    inner = learner.inner

    def support_loss(fast: Any) -> jax.Array:
        return score_rows(learner, adapted.replace(fast=fast), support, context.fold_in(0))[0]

    gradient = jax.grad(support_loss)(adapted.fast)
    if inner.first_order:
        gradient = jax.lax.stop_gradient(gradient)
    if (limit := inner.clip) is not None:
        gradient = jax.tree.map(lambda leaf: jnp.clip(leaf, -limit, limit), gradient)
    for index, part in enumerate(learner.regularizers, start=1):
        gradient = part.inner_gradient(adapted.own[index], gradient, context.fold_in(index))
    return learner.backbone.step(adapted.own[0], adapted.fast, gradient, inner.rates)


def _ready_for_queries(learner: Learner, adapted: Adapted, support: Rows, context: Pass) -> Adapted:
    """Fixes batch norm to the support set's statistics, unless the learner is transductive."""
    if learner.transductive:
        return adapted
    output = forward(learner, adapted, support.x, support.mask, context)
    return adapted.replace(moments=output.moments)
