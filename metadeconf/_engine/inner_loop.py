"""The inner loop, written once and for one task. Training and prediction both run it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metadeconf._engine.forward import (
    extract_features,
    fixed_body,
    for_part,
    forward,
    objective_score,
    score_rows,
)
from metadeconf._engine.hook_checks import check_solution, shaped_like
from metadeconf._engine.inner_update import InnerUpdate, adaptable_weights
from metadeconf._engine.speed.low_rank import empty_changes
from metadeconf._engine.speed.unrolling import scan_steps
from metadeconf.base.contexts import Pass
from metadeconf.base.episodes import Rows, by_label, label_weights
from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import label_mean
from metadeconf.base.parts import Need
from metadeconf.base.state import Adapted, State
from metadeconf.base.weight_names import Named


class Adaptation:
    """Adapts the fast weights to one support set."""

    def __init__(
        self, learner: Learner, state: State, support: Rows, context: Pass, plans: Any = None
    ) -> None:
        self._learner, self._support, self._context = learner, support, context
        params = state.params
        self.start = learner.backbone.start(params["parts"][0], adaptable_weights(learner, params))
        self._initial = Adapted(
            params,
            state.constants,
            self.start,
            state.signature,
            classes=support.classes,
            plans=plans,
        )
        self._body = fixed_body(learner, self._initial, support, context)

    def run(
        self, steps: int, after_step: Callable[[Named, jax.Array], Any] = lambda fast, step: None
    ) -> tuple[Named, Any]:
        """Returns the adapted fast weights, and a stack of what `after_step` returned."""
        learner = self._learner
        if Need.INNER_STEPS in learner.backbone.lacks:
            return self._solve(reads_support=steps > 0), None
        update = InnerUpdate(learner, self._initial.params)
        changes = {}
        if self._context.training:  # Adapting alone is cheap, and may take any number of steps.
            given = (learner, self._initial, self._support)
            changes = empty_changes(*given, lambda: extract_features(*given, self._context).layers)

        def advance(carry: tuple[Named, Any], step: Any) -> tuple[Named, Any]:
            fast, optimizer_state = carry
            context = self._context.fold_in(step)

            def loss_of(fast: Named) -> jax.Array:
                return self.support_loss(fast, context.fold_in(0))

            probes = {name: fast[name].probed() for name in changes}
            loss, gradient = jax.value_and_grad(loss_of)(fast | probes)
            gradient = self._shaped(gradient, context)
            return update.apply(fast, optimizer_state, gradient, step, loss, loss_of)

        first = (self.start | changes, update.init(self.start))
        weights = optax.tree.size(self.start) if self._context.training else 0
        return scan_steps(advance, after_step, first, steps, weights, learner.inner.remat)

    def support_loss(self, fast: Named, context: Pass) -> jax.Array:
        learner = self._learner

        def one_draw(context: Pass) -> jax.Array:
            adapted = self._with(fast)
            return score_rows(learner, adapted, self._support, context.fold_in(0), self._body)[0]

        draws = max((part.test_draws for part in learner.regularizers), default=1)
        if context.training or draws == 1:
            loss = one_draw(context)
        else:
            loss = jax.vmap(lambda draw: one_draw(context.fold_in(draw)))(jnp.arange(draws)).mean()
        return loss + learner.backbone.inner_penalty(self.start, fast)

    def plain_support_loss(self, fast: Named, context: Pass) -> jax.Array:
        """Returns the support loss without any part's terms."""
        scores = self.support_scores(fast, context)
        losses, _ = objective_score(self._learner, self._with(fast), self._support, context, scores)
        return label_mean(losses, label_weights(self._support))

    def support_scores(self, fast: Named, context: Pass) -> jax.Array:
        return forward(self._learner, self._with(fast), self._support, context, self._body).scores

    def ready_for_queries(self, fast: Named, context: Pass) -> Adapted:
        """Adds batch norm's statistics of the support set, if query passes use those."""
        learner, adapted = self._learner, self._with(fast)
        if learner.transductive:
            return adapted
        context = dataclasses.replace(context, supplies="statistics")
        trace = extract_features(learner, adapted, self._support, context, self._body)
        return adapted.replace(moments=trace.moments)

    def with_donors(self, ready: Adapted, query_context: Pass) -> Adapted:
        """Adds the support set's values at each site, under that query pass's dropout masks."""
        if not any(part.reads_support_sites for part in self._learner.regularizers):
            return ready
        context = dataclasses.replace(query_context, role="support", supplies="donors")
        unaltered = fixed_body(self._learner, ready, self._support, context) is not None
        body = self._body if unaltered else None
        trace = extract_features(self._learner, ready, self._support, context, body)
        return ready.replace(support_sites=dict(trace.sites))

    def _with(self, fast: Named) -> Adapted:
        return self._initial.replace(fast=fast)

    def _solve(self, reads_support: bool) -> Named:
        learner, initial, support = self._learner, self._initial, self._support
        features = extract_features(learner, initial, support, self._context, self._body).values
        require(
            support.weights is None or support.weights.ndim < features.ndim,
            f"{learner.backbone.name} solves for all of a row's targets together, so the support "
            "mask cannot mark single targets; choose a backbone that takes gradient steps.",
        )
        features, rows = by_label(support, features)
        if not reads_support:
            y, mask, weights = jax.tree.map(jnp.zeros_like, (rows.y, rows.mask, rows.weights))
            rows = rows._replace(y=y, mask=mask, weights=weights)
        with learner.head.at_precision():
            solved = learner.backbone.solve(initial.params["parts"][0], features, rows)
        check_solution(learner, solved)
        return solved

    def _shaped(self, gradient: Named, context: Pass) -> Named:
        inner = self._learner.inner
        if inner.first_order:
            gradient = jax.lax.stop_gradient(gradient)
        if (limit := inner.clip) is not None:
            gradient = jax.tree.map(lambda leaf: jnp.clip(leaf, -limit, limit), gradient)
        for index, part, part_params in self._learner.regularizers_with(self._initial.params):
            altered = part.inner_gradient(
                part_params, gradient, for_part(self._initial, index, context)
            )
            gradient = shaped_like(gradient, altered, part, "inner_gradient")
        return gradient


def adapt_task(
    learner: Learner, state: State, support: Rows, key: jax.Array, steps: int
) -> Adapted:
    """Adapts at test time, and keeps no history."""
    descent_key, moments_key = jax.random.split(key)
    adaptation = Adaptation(learner, state, support, Pass("support", False, descent_key))
    fast, _ = adaptation.run(steps)
    return adaptation.ready_for_queries(fast, Pass("support", False, moments_key))
