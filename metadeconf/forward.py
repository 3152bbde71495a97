"""One run of the network over one task's rows, with every part's hooks in place."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.contexts import Output, Pass
from metadeconf.episodes import Rows, masked_mean, masked_moments
from metadeconf.errors import require
from metadeconf.head import Surroundings, label_scores
from metadeconf.hook_checks import loss_term, shaped_like
from metadeconf.low_rank import change_of, is_change
from metadeconf.model import FEATURES, INPUT, Linear, Moments, Taps
from metadeconf.parts import LossAndMetric
from metadeconf.settings import Learner
from metadeconf.state import Adapted
from metadeconf.weights import HEAD, MODEL, is_under

# Sites fold in their number, so other places count from where no site will.
_WEIGHTS_STREAM, _LOSS_STREAM = 2**20, 2**21


class Trace(NamedTuple):
    """What a pass has met so far. `values` are the latest, flattened to `[rows, features]`."""

    values: jax.Array
    sites: tuple[tuple[str, jax.Array], ...] = ()
    layers: tuple[Linear, ...] = ()
    moments: tuple[Moments, ...] = ()


def flattened(features: Any, rows: int) -> jax.Array:
    require(
        isinstance(features, jax.Array) and features.shape[:1] == (rows,),
        f"The model returned {jax.tree.map(jnp.shape, features)} for {rows} rows; it must "
        "return one array of shape [rows, features].",
    )
    return features.reshape(rows, math.prod(features.shape[1:]))


def for_part(adapted: Adapted, index: int, context: Pass) -> Pass:
    """The context that the part at `index` gets."""
    plan = None if adapted.plans is None else adapted.plans[index]
    return dataclasses.replace(
        context.fold_in(index), plan=plan, support_sites=adapted.support_sites
    )


class _Run:
    """Takes one pass through the body, the features' site and the head."""

    def __init__(self, learner: Learner, adapted: Adapted, rows: Rows, context: Pass) -> None:
        self._learner, self._adapted, self._context = learner, adapted, context
        self._inputs, self._mask = rows.x, rows.mask
        self.trace = Trace(rows.x)
        self.altered = False
        first, *others = adapted.params["parts"]
        whole = {name: weight for name, weight in adapted.fast.items() if not is_change(weight)}
        first, weights = learner.backbone.merge(first, adapted.params["weights"], whole)
        self._own = [first, *others]
        self._weights = self._through_parts(
            "at_weights", weights, _WEIGHTS_STREAM, lambda weights: (weights,)
        )

    def body(self) -> None:
        context, x = self._context, self.trace.values
        taps = Taps(
            site=lambda name, values: self._narrowed(self._site(name, values)),
            linear=lambda layer: self._linear(layer).astype(layer.outputs.dtype),
            moments=self._moments,
            key=context.fold_in(0).key,
            training=context.training,
        )
        weights, constants = self._narrowed((self._weights[MODEL], self._adapted.constants))
        features = self._learner.model.apply(weights, constants, taps.site(INPUT, x), taps)
        features = flattened(features, len(x))
        if self._learner.compute_dtype is not None:
            features = features.astype(jnp.promote_types(features.dtype, jnp.float32))
        self.trace = self.trace._replace(values=features)

    def features(self, body: Trace | None) -> Trace:
        if body is None:
            self.body()
        else:
            self.trace = body
        features = self._site(FEATURES, self.trace.values)
        return self.trace._replace(values=features)

    def head(self, features: jax.Array) -> Output:
        learner, weights = self._learner, self._weights[HEAD]
        around = Surroundings(
            learner.objective, self._adapted.constants, self._linear, self._inputs
        )
        self.altered = False
        predictive = learner.head.predictive(weights, features, around)
        if predictive is None:
            grid = learner.head.apply(weights, features, around)
        else:
            grid = predictive.mean()[:, None]
        layers = {layer.name: layer for layer in self.trace.layers}
        # Most passes read only the scores, and then the grid is never computed.
        scores = None if self.altered else learner.head.direct_scores(weights, features)
        return Output(grid, layers, predictive, label_scores(grid) if scores is None else scores)

    def _narrowed(self, tree: Any) -> Any:
        """The body may compute in fewer bits. Weights, the head and losses keep theirs."""
        dtype = self._learner.compute_dtype

        def narrow(leaf: jax.Array) -> jax.Array:
            return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

        return tree if dtype is None else jax.tree.map(narrow, tree)

    def _site(self, name: str, values: jax.Array) -> jax.Array:
        stream = len(self.trace.sites) + 1
        values = self._through_parts("at_site", values, stream, lambda values: (name, values))
        self.trace = self.trace._replace(sites=(*self.trace.sites, (name, values)))
        return values

    def _linear(self, layer: Linear) -> jax.Array:
        if change := change_of(layer, self._adapted.fast):
            reads_support = self._context.role == "support" and layer.inputs is self._inputs
            layer = layer._replace(outputs=change.applied_to(layer, reads_support))
        self.trace = self.trace._replace(layers=(*self.trace.layers, layer))
        return self._through_parts(
            "at_linear",
            layer.outputs,
            _WEIGHTS_STREAM + len(self.trace.layers),
            lambda outputs: (layer._replace(outputs=outputs),),
        )

    def _moments(self, values: jax.Array, axes: tuple[int, ...]) -> Moments:
        stored, used = self._adapted.moments, self.trace.moments
        moments = masked_moments(values, axes, self._mask) if stored is None else stored[len(used)]
        self.trace = self.trace._replace(moments=(*used, moments))
        return moments

    def _through_parts(
        self, hook: str, given: Any, stream: int, arguments: Callable[[Any], tuple[Any, ...]]
    ) -> Any:
        values, here = given, self._context.fold_in(stream)
        for index, (part, own) in enumerate(zip(self._learner.parts, self._own, strict=True)):
            context = for_part(self._adapted, index, here)
            altered = getattr(part, hook)(own, *arguments(values), context)
            values = shaped_like(values, altered, part, hook)
        self.altered |= any(map(operator.is_not, *map(jax.tree.leaves, (values, given))))
        return values


def fixed_body(learner: Learner, adapted: Adapted, rows: Rows, context: Pass) -> Trace | None:
    """The body's pass, if every inner step can share it: it neither adapts nor meets a hook."""
    if not all(is_under(name, [HEAD]) for name in adapted.fast):
        return None
    run = _Run(learner, adapted, rows, context)
    run.body()
    return None if run.altered else run.trace


def extract_features(
    learner: Learner, adapted: Adapted, rows: Rows, context: Pass, body: Trace | None = None
) -> Trace:
    return _Run(learner, adapted, rows, context).features(body)


def forward(
    learner: Learner, adapted: Adapted, rows: Rows, context: Pass, body: Trace | None = None
) -> Output:
    """Runs the network on the inputs of `rows`, or only its head if given a `fixed_body`."""
    run = _Run(learner, adapted, rows, context)
    return run.head(run.features(body).values)


def score_rows(
    learner: Learner, adapted: Adapted, rows: Rows, context: Pass, body: Trace | None = None
) -> LossAndMetric:
    """The mean loss, with the parts' terms, and the metric."""
    output = forward(learner, adapted, rows, context, body)
    loss = learner.objective.loss(output.scores, rows.y)
    for index, (part, own) in enumerate(zip(learner.parts, adapted.params["parts"], strict=True)):
        term = part.row_loss(
            own, output, rows, for_part(adapted, index, context.fold_in(_LOSS_STREAM))
        )
        loss += loss_term(term, part, "row_loss", loss.shape)
    return masked_mean(loss, rows.mask), learner.objective.metric(output.scores, rows.y, rows.mask)
