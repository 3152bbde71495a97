"""The inner loop, which adapts to one task's support set. Training and prediction both run it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metadeconf._engine.averages import Measurement, by_layer
from metadeconf._engine.forward import (
    Trace,
    extract_features,
    fixed_body,
    for_part,
    forward,
    objective_score,
    score_rows,
)
from metadeconf._engine.hook_checks import check_solution, loss_term, shaped_like
from metadeconf._engine.inner_update import InnerUpdate, adaptable_weights
from metadeconf._engine.speed.low_rank import empty_changes
from metadeconf._engine.speed.unrolling import scan_steps
from metadeconf.base.contexts import InnerStep, Pass
from metadeconf.base.episodes import Rows, by_label, label_weights
from metadeconf.base.errors import require
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import label_mean
from metadeconf.base.parts import Need
from metadeconf.base.state import Adapted, State
from metadeconf.base.weight_names import HEAD, Named, is_under


class Descent(NamedTuple):
    """Holds the results of the inner steps.

    Attributes:
        fast: The adapted fast weights.
        observed: A stack of what `after_step` returned.
        measured: Each batch norm layer's statistics of the support set, with a row for each step.
    """

    fast: Named
    observed: Any
    measured: dict[str, Measurement]


class Adaptation:
    """Adapts the fast weights to one support set.

    Where a method takes a `step`, that is the number of inner steps that gave its fast weights.

    Attributes:
        start: The fast weights before adaptation.
    """

    def __init__(
        self, learner: Learner, state: State, support: Rows, context: Pass, plans: Any = None
    ) -> None:
        self._learner, self._support, self._context = learner, support, context
        self._initial = unadapted(learner, state).replace(classes=support.classes, plans=plans)
        self.start = self._initial.fast
        self._body = fixed_body(learner, self._initial, support, context)

    def run(
        self, steps: int, after_step: Callable[[Named, jax.Array], Any] = lambda fast, step: None
    ) -> Descent:
        """Takes `steps` inner steps, or solves in closed form if the backbone does that.

        `after_step` is called with the fast weights after each step, and the step's index from 0.
        """
        learner, backbone_params = self._learner, self._initial.params["parts"][0]
        if Need.INNER_STEPS in learner.backbone.lacks:
            return self._solve(reads_support=steps > 0)
        update = InnerUpdate(learner, self._initial.params)
        changes = {}
        # Low-rank changes serve training only. A test-time adaptation is cheap without them, and
        # may take any number of steps.
        if self._context.training:
            arguments = (learner, self._initial, self._support)
            changes = empty_changes(
                *arguments, lambda: extract_features(*arguments, self._context).layers
            )

        def advance(carry: tuple[Named, Any], step: Any) -> tuple[tuple[Named, Any], Any]:
            fast, (optimizer_state, backbone_state) = carry
            context, adapted = self._context.fold_in(step), self._adapted_with(fast, step)
            measure = functools.partial(self._measured_loss, step=step, context=context.fold_in(0))
            probes = {name: fast[name].probed() for name in changes}
            (loss, measured), gradient = jax.value_and_grad(measure, has_aux=True)(fast | probes)
            gradient = self._altered_gradient(gradient, adapted, context)
            moved, optimizer_state = update.apply(
                fast, optimizer_state, gradient, step, loss, lambda fast: measure(fast)[0]
            )
            inner_step = InnerStep(fast, loss, gradient, moved)
            result = learner.backbone.inner_update(
                backbone_params,
                inner_step,
                backbone_state,
                for_part(adapted, 0, context.fold_in(1)),
            )
            moved, backbone_state = shaped_like(
                (moved, backbone_state), result, learner.backbone, "inner_update"
            )
            return (moved, (optimizer_state, backbone_state)), measured

        states = update.init(self.start), learner.backbone.inner_state(backbone_params, self.start)
        first_carry = (self.start | changes, states)
        weight_count = optax.tree.size(self.start) if self._context.training else 0
        descent = Descent(
            *scan_steps(advance, after_step, first_carry, steps, weight_count, learner.inner.remat)
        )
        if steps or not descent.measured:
            return descent
        # Without any step, batch norm's running averages still need one row of statistics.
        arguments = (learner, self._initial, self._support)
        return descent._replace(
            measured=_measured_as_one_step(extract_features(*arguments, self._context))
        )

    def support_loss(self, fast: Named, step: Any, context: Pass) -> jax.Array:
        """Returns the loss that the inner steps lower, with the parts' terms."""
        return self._measured_loss(fast, step, context)[0]

    def plain_support_loss(self, context: Pass) -> jax.Array:
        """Returns the support loss before adaptation, without any part's terms."""
        scores = self.support_scores(self.start, 0, context)
        losses, _ = objective_score(self._learner, self._initial, self._support, context, scores)
        return label_mean(losses, label_weights(self._support))

    def support_scores(self, fast: Named, step: Any, context: Pass) -> jax.Array:
        """Returns the network's scores for the support rows under these fast weights."""
        adapted = self._adapted_with(fast, step)
        return forward(self._learner, adapted, self._support, context, self._body_for(fast)).scores

    def ready_for_queries(self, fast: Named, step: Any, context: Pass) -> Adapted:
        """Returns the adapted model, with the support set's batch norm statistics for its queries.

        A transductive learner needs none, since it takes them from the query rows.
        """
        learner, adapted = self._learner, self._adapted_with(fast, step)
        if learner.transductive:
            return adapted
        context = dataclasses.replace(context, supplies="statistics")
        trace = extract_features(learner, adapted, self._support, context, self._body_for(fast))
        return adapted.replace(moments=trace.moments)

    def with_donors(self, ready: Adapted, query_context: Pass) -> Adapted:
        """Adds the support set's values at each site, for regularizers that mix them into queries.

        These donor values are computed under the dropout masks of that query pass.
        """
        if not any(part.reads_support_sites for part in self._learner.regularizers):
            return ready
        context = dataclasses.replace(query_context, role="support", supplies="donors")
        unaltered = fixed_body(self._learner, ready, self._support, context) is not None
        body = self._body if unaltered else None
        trace = extract_features(self._learner, ready, self._support, context, body)
        return ready.replace(support_sites=dict(trace.sites))

    def _adapted_with(self, fast: Named, step: Any) -> Adapted:
        return self._initial.replace(fast=fast, step=step)

    def _body_for(self, fast: Named) -> Trace | None:
        """Returns the body's precomputed pass, unless `solve` has changed more than the head."""
        return self._body if all(is_under(name, [HEAD]) for name in fast) else None

    def _measured_loss(self, fast: Named, step: Any, context: Pass) -> tuple[jax.Array, Any]:
        """Returns the support loss, and in training the statistics that batch norm took.

        At test time the loss is the mean of several random passes, if a regularizer asks for that.
        """
        learner, adapted = self._learner, self._adapted_with(fast, step)

        def one_draw(context: Pass) -> tuple[jax.Array, Any]:
            arguments = (learner, adapted, self._support, context.fold_in(0), self._body_for(fast))
            loss, _, trace = score_rows(*arguments)
            return loss, by_layer(trace.measured if context.training else ())

        draws = max((part.test_draws for part in learner.regularizers), default=1)
        if context.training or draws == 1:
            loss, measured = one_draw(context)
        else:
            losses, measured = jax.vmap(lambda draw: one_draw(context.fold_in(draw)))(
                jnp.arange(draws)
            )
            loss = losses.mean()
        return loss + self._inner_penalty(fast), measured

    def _inner_penalty(self, fast: Named) -> jax.Array | float:
        """Calls the backbone's `inner_penalty`, whose override may leave out `params`."""
        backbone, arguments = self._learner.backbone, [self.start, fast]
        parameters = inspect.signature(backbone.inner_penalty).parameters.values()
        required = [
            parameter.kind for parameter in parameters if parameter.default is parameter.empty
        ]
        if required != [inspect.Parameter.POSITIONAL_OR_KEYWORD] * 2:
            arguments.insert(0, self._initial.params["parts"][0])
        return loss_term(backbone.inner_penalty(*arguments), backbone, "inner_penalty")

    def _solve(self, reads_support: bool) -> Descent:
        """Solves for the fast weights in closed form.

        Without `reads_support`, all rows are masked, which gives the model before adaptation.
        """
        learner, initial, support = self._learner, self._initial, self._support
        trace = extract_features(learner, initial, support, self._context, self._body)
        features = trace.values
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
        return Descent(solved, None, _measured_as_one_step(trace))

    def _altered_gradient(self, gradient: Named, adapted: Adapted, context: Pass) -> Named:
        """Applies `first_order`, clipping and the regularizers' hooks to an inner gradient."""
        inner = self._learner.inner
        if inner.first_order:
            gradient = jax.lax.stop_gradient(gradient)
        if (limit := inner.clip) is not None:
            gradient = jax.tree.map(lambda leaf: jnp.clip(leaf, -limit, limit), gradient)
        for index, part, part_params in self._learner.regularizers_with(self._initial.params):
            altered = part.inner_gradient(part_params, gradient, for_part(adapted, index, context))
            gradient = shaped_like(gradient, altered, part, "inner_gradient")
        return gradient


def _measured_as_one_step(trace: Trace) -> dict[str, Measurement]:
    """Returns a pass's batch norm statistics by layer, with a leading axis of one inner step."""
    return jax.tree.map(lambda values: values[None], by_layer(trace.measured))


def unadapted(learner: Learner, state: State) -> Adapted:
    """Returns the model before adaptation."""
    params, signature = state.params, state.signature
    adaptable = adaptable_weights(learner, params)
    if signature.earlier_layout:  # Such a state has learned to adapt in the model's own type.
        adaptable |= signature.narrowed(adaptable)
    start = learner.backbone.start(params["parts"][0], adaptable)
    return Adapted(params, state.constants, start, signature, averages=state.averages)


def adapt_task(
    learner: Learner, state: State, support: Rows, key: jax.Array, steps: int
) -> Adapted:
    """Adapts to one encoded support set at test time, and returns the model ready for queries."""
    descent_key, moments_key = jax.random.split(key)
    adaptation = Adaptation(learner, state, support, Pass("support", False, descent_key))
    fast = adaptation.run(steps).fast
    steps_taken = min(steps, 1) if Need.INNER_STEPS in learner.backbone.lacks else steps
    return adaptation.ready_for_queries(
        fast, jnp.int32(steps_taken), Pass("support", False, moments_key)
    )
