"""What one training task adds to the outer loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf._engine.forward import fixed_body, score_rows
from metadeconf._engine.hook_checks import loss_term
from metadeconf._engine.inner_loop import Adaptation
from metadeconf.base.contexts import Pass, TaskContext
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.parts import LossAndMetric, Need
from metadeconf.base.state import State
from metadeconf.base.weight_names import Named

# Inner steps fold in their number, so other passes count from where no step will.
_BEFORE, _AFTER = 2**20, 2**20 + 1


class TrainingTask:
    """One task, as the regularizers rewrite and plan it."""

    def __init__(self, learner: Learner, state: State, task: Episodes, key: jax.Array) -> None:
        self._learner, self._state = learner, state
        rewrite_key, support_key, self._query_key = jax.random.split(key, 3)
        self._task, self._plans = _prepared(learner, state, task, rewrite_key)
        self._context = Pass("support", True, support_key)
        self._adaptation = self._adaptation_of(state)

    def initial_loss(self) -> jax.Array:
        """Returns the objective's loss on the support set, before adaptation."""
        adaptation = self._adaptation
        return adaptation.plain_support_loss(adaptation.start, self._context.fold_in(_BEFORE))

    def outer_loss(self) -> LossAndMetric:
        """Returns the outer loss (Eqs. 4 and 6), and the query metric after the last step."""
        inner, backbone = self._learner.inner, self._learner.backbone
        if inner.step_weights is not None:
            return self._multi_step_loss(inner.step_weights)

        def score_query(fast: Named) -> LossAndMetric:
            loss, metric = self._score_query(fast, max(inner.steps - 1, 0))
            return loss + self._penalty(fast), metric

        solver = self._adaptation
        if Need.UNROLLING in backbone.lacks and Need.INNER_STEPS not in backbone.lacks:
            solver = self._adaptation_of(jax.lax.stop_gradient(self._state))
        fast, _ = solver.run(self._learner.train_steps)
        support_loss = functools.partial(
            self._adaptation.support_loss, context=self._context.fold_in(_AFTER)
        )
        return backbone.outer_loss(self._adaptation.start, fast, support_loss, score_query)

    def _multi_step_loss(self, weights: Any) -> LossAndMetric:
        steps = self._learner.inner.steps
        ready = self._adaptation.ready_for_queries(
            self._adaptation.start, self._context.fold_in(_BEFORE)
        )
        context = Pass("query", True, self._query_key).fold_in(_BEFORE)
        ready = self._adaptation.with_donors(ready, context)
        body = fixed_body(self._learner, ready, self._task.query, context)
        fast, (losses, metrics) = self._adaptation.run(
            steps, functools.partial(self._score_query, body=body)
        )
        values = weights(self._state.step, steps) if callable(weights) else weights
        return jnp.dot(jnp.asarray(values, losses.dtype), losses) + self._penalty(fast), metrics[-1]

    def _score_query(self, fast: Named, step: Any, body: Any = None) -> LossAndMetric:
        place = jnp.asarray(step)
        ready = self._adaptation.ready_for_queries(
            fast, Pass("support", True, self._query_key, (place, 0))
        )
        context = Pass("query", True, self._query_key, (place, 1))
        ready = self._adaptation.with_donors(ready, context)
        return score_rows(self._learner, ready, self._task.query, context, body)

    def _penalty(self, fast: Named) -> jax.Array | float:
        before = functools.partial(self._support_scores, self._adaptation.start, _BEFORE)
        after = functools.partial(self._support_scores, fast, _AFTER)
        return sum(
            loss_term(
                part.task_penalty(part_params, self._task.support, before, after),
                part,
                "task_penalty",
            )
            for _, part, part_params in self._learner.regularizers_with(self._state.params)
        )

    def _support_scores(self, fast: Named, stream: int) -> jax.Array:
        return self._adaptation.support_scores(fast, self._context.fold_in(stream))

    def _adaptation_of(self, state: State) -> Adaptation:
        return Adaptation(self._learner, state, self._task.support, self._context, self._plans)


def _prepared(
    learner: Learner, state: State, task: Episodes, key: jax.Array
) -> tuple[Episodes, tuple[Any, ...]]:
    """Returns the rewritten task, and each part's plan.

    The backbone, which comes first, has none.
    """
    parts = learner.regularizers
    for index, part in enumerate(parts):
        task = part.rewrite_task(jax.random.fold_in(key, index), task)
        require(isinstance(task, Episodes), f"{part.name}.rewrite_task must return md.Episodes.")
    plans: tuple[Any, ...] = ()
    for index, part in enumerate(parts, start=len(parts)):
        context = TaskContext(jax.random.fold_in(key, index), state.step, state.sites, plans)
        planned = part.plan(task, context)
        require(
            isinstance(planned, tuple) and isinstance(planned[-1], Episodes),
            f"{part.name}.plan must return a pair: its plan, and the task.",
        )
        plan, task = planned
        plans += (plan,)
    return task, (None, *plans)
