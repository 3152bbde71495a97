"""What one training task adds to the outer loss."""

import functools
from collections.abc import Callable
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

# Numbers to fold into the keys of the passes before and after adaptation. An inner step folds in
# its index, so these lie beyond any index that a step will have.
_BEFORE, _AFTER = 2**20, 2**20 + 1


class TrainingTask:
    """Computes the losses of one meta-training task, after the regularizers have rewritten it."""

    def __init__(self, learner: Learner, state: State, task: Episodes, key: jax.Array) -> None:
        self._learner, self._state = learner, state
        rewrite_key, support_key, self._query_key = jax.random.split(key, 3)
        self._task, self._plans = _rewritten_and_planned(learner, state, task, rewrite_key)
        self._context = Pass("support", True, support_key)
        self._adaptation = self._adaptation_of(state)

    def initial_loss(self) -> jax.Array:
        """Returns the objective's loss on the support set, before adaptation."""
        return self._adaptation.plain_support_loss(self._context.fold_in(_BEFORE))

    def outer_loss(self) -> tuple[jax.Array, jax.Array, Any]:
        """Adapts to the support set, and returns the task's outer loss (Eqs. 4 and 6 of the paper).

        It also returns the query metric after the last step, and batch norm's statistics of the
        support set.
        """
        learner, solver = self._learner, self._adaptation
        if learner.inner.step_weights is not None:
            return self._multi_step_loss(learner.inner.step_weights)
        lacks = learner.backbone.lacks
        if Need.UNROLLING in lacks and Need.INNER_STEPS not in lacks:
            solver = self._adaptation_of(jax.lax.stop_gradient(self._state))
        fast, _, measured = solver.run(learner.train_steps)

        def score_query(fast: Named) -> LossAndMetric:
            step_index = max(learner.inner.steps - 1, 0)
            loss, metric = self._score_query(fast, learner.train_steps, step_index)
            return loss + self._penalty(fast), metric

        return *self._backbone_loss(fast, learner.train_steps, score_query), measured

    def _multi_step_loss(self, weights: Any) -> tuple[jax.Array, jax.Array, Any]:
        """Works as `outer_loss`, with a weighted sum of the query losses after each inner step."""
        adaptation, steps = self._adaptation, self._learner.inner.steps
        ready = adaptation.ready_for_queries(adaptation.start, 0, self._context.fold_in(_BEFORE))
        context = Pass("query", True, self._query_key).fold_in(_BEFORE)
        ready = adaptation.with_donors(ready, context)
        body = fixed_body(self._learner, ready, self._task.query, context)

        def after_step(fast: Named, step_index: jax.Array) -> LossAndMetric:
            steps_taken = step_index + 1
            return self._backbone_loss(
                fast,
                steps_taken,
                lambda fast: self._score_query(fast, steps_taken, step_index, body),
            )

        fast, (losses, metrics), measured = adaptation.run(steps, after_step)
        values = weights(self._state.step, steps) if callable(weights) else weights
        loss = jnp.dot(jnp.asarray(values, losses.dtype), losses) + self._penalty(fast)
        return loss, metrics[-1], measured

    def _backbone_loss(
        self, fast: Named, step: Any, score_query: Callable[[Named], LossAndMetric]
    ) -> LossAndMetric:
        """Returns the loss and metric that the backbone's `outer_loss` gives for these weights."""
        support_loss = functools.partial(
            self._adaptation.support_loss, step=step, context=self._context.fold_in(_AFTER)
        )
        start = self._adaptation.start
        return self._learner.backbone.outer_loss(start, fast, support_loss, score_query)

    def _score_query(
        self, fast: Named, step: Any, step_index: Any, body: Any = None
    ) -> LossAndMetric:
        """Returns the query loss and metric after `step` inner steps.

        `step_index` decides the keys of the passes.
        """
        step_index = jnp.asarray(step_index)
        ready = self._adaptation.ready_for_queries(
            fast, step, Pass("support", True, self._query_key, (step_index, 0))
        )
        context = Pass("query", True, self._query_key, (step_index, 1))
        ready = self._adaptation.with_donors(ready, context)
        return score_rows(self._learner, ready, self._task.query, context, body)[:2]

    def _penalty(self, fast: Named) -> jax.Array | float:
        """Returns the sum of the regularizers' `task_penalty` terms."""
        scores, context = self._adaptation.support_scores, self._context
        before = functools.partial(scores, self._adaptation.start, 0, context.fold_in(_BEFORE))
        after = functools.partial(scores, fast, self._learner.train_steps, context.fold_in(_AFTER))
        return sum(
            loss_term(
                part.task_penalty(part_params, self._task.support, before, after),
                part,
                "task_penalty",
            )
            for _, part, part_params in self._learner.regularizers_with(self._state.params)
        )

    def _adaptation_of(self, state: State) -> Adaptation:
        return Adaptation(self._learner, state, self._task.support, self._context, self._plans)


def _rewritten_and_planned(
    learner: Learner, state: State, task: Episodes, key: jax.Array
) -> tuple[Episodes, tuple[Any, ...]]:
    """Runs the regularizers' `rewrite_task` and `plan` hooks on one task.

    Returns the task, and a plan for each part. The backbone comes first, and its plan is None.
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
