"""The forward pass of the network over one task's rows, with every part's hooks applied."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from metadeconf._engine.averages import Measurement
from metadeconf._engine.hook_checks import check_absent_classes, check_head, loss_term, shaped_like
from metadeconf._engine.speed.class_numbers import score_by_numbers
from metadeconf._engine.speed.low_rank import change_of, is_change
from metadeconf._engine.survey import survey
from metadeconf.base.contexts import Output, Pass
from metadeconf.base.episodes import (
    Moments,
    Rows,
    by_label,
    is_array,
    label_weights,
    length,
    masked_moments,
    network_inputs,
    real_rows,
)
from metadeconf.base.errors import ShapeError, require
from metadeconf.base.head import HeadContext, label_scores
from metadeconf.base.learner import Learner
from metadeconf.base.model import FEATURES, Averaging, Linear, Taps, through_input_sites
from metadeconf.base.objectives import Classification, Score, among_classes, label_mean
from metadeconf.base.signature import Signature
from metadeconf.base.state import Adapted
from metadeconf.base.weight_names import HEAD, MODEL, by_name, is_under, overlay

# Numbers to fold into a pass's key, so that each use of randomness has a separate stream. A site
# folds in its index, so these lie far beyond any site's, and far apart.
_WEIGHTS_STREAM, _LOSS_STREAM, _OBJECTIVE_STREAM, _HEAD_STREAM = 2**20, 2**21, 2**22, 2**23


class Trace(NamedTuple):
    """Holds what a pass has recorded so far, in the order of the calls.

    Attributes:
        values: The inputs at first, and the features once the body has run.
        sites: Each site's name, and its values after the hooks.
        layers: The calls of dense and convolutional layers.
        moments: The mean and variance that each batch norm call used.
        measured: The same statistics with their layers' names, for the running averages.
    """

    values: Any
    sites: tuple[tuple[str, jax.Array], ...] = ()
    layers: tuple[Linear, ...] = ()
    moments: tuple[Moments, ...] = ()
    measured: tuple[tuple[str, Measurement], ...] = ()


def flattened(features: Any, rows: int, label_axes: int = 0) -> jax.Array:
    """Reshapes features to `[rows, features]`, with any axes of the labels between those two."""
    kept = 1 + label_axes
    if not (
        isinstance(features, jax.Array)
        and features.shape[:1] == (rows,)
        and features.ndim > kept - (kept == 1)
    ):
        axes = ", ".join(["rows", *["positions"] * label_axes, "features"])
        raise ShapeError(
            f"The model returned {jax.tree.map(jnp.shape, features)} for {rows} rows; it must "
            f"return one array of shape [{axes}]"
            + (", since the labels have one for each position." if label_axes else ".")
        )
    return features.reshape(*features.shape[:kept], math.prod(features.shape[kept:]))


def for_part(adapted: Adapted, index: int, context: Pass) -> Pass:
    """Returns the context that the part at `index` gets."""
    plan = None if adapted.plans is None else adapted.plans[index]
    return dataclasses.replace(
        context.fold_in(index),
        plan=plan,
        support_sites=adapted.support_sites,
        step=np.int32(adapted.step) if isinstance(adapted.step, int) else adapted.step,
    )


class Run:
    """Runs one forward pass: the model (the body), the site "features", and then the head.

    Attributes:
        trace: What the pass has recorded so far.
        weights: The network's weights, as this pass uses them.
        altered: Whether a hook has changed anything.
        acting: The names of the parts that have changed a site's or a layer's values.
        norms: The name and the feature shape of each batch norm layer, in the order of the calls.
        part_params: What each part's hooks get as their `params`.
    """

    def __init__(self, learner: Learner, adapted: Adapted, rows: Rows, context: Pass) -> None:
        self._learner, self._adapted, self._context = learner, adapted, context
        self._rows, self._survey = rows, survey(learner, adapted.signature)
        self.trace = Trace(rows.x)
        self._classes = adapted.classes if rows.classes is None else rows.classes
        self.acting: dict[str, None] = {}
        self.norms: list[tuple[str, tuple[int, ...]]] = []
        self._transforms = jax.extend.core.get_opaque_trace_state()
        backbone_params, *regularizer_params = adapted.params["parts"]
        # Low-rank changes are not merged into the weights; `_linear` applies them.
        arrays = {name: weight for name, weight in adapted.fast.items() if not is_change(weight)}
        backbone_params, weights = learner.backbone.merge(
            backbone_params, adapted.params["weights"], arrays
        )
        self.part_params = [backbone_params, *regularizer_params]
        self.altered = _differ(weights[MODEL], adapted.params["weights"][MODEL])
        weights = self._through_parts(
            "at_weights", weights, _WEIGHTS_STREAM, lambda weights: (weights,)
        )
        self.weights = as_held(adapted.signature, weights)

    def body(self) -> None:
        """Runs the model on the inputs, and leaves its outputs in `trace.values`."""
        learner, context, exact = self._learner, self._context, self._survey.exact_inputs

        def linear(layer: Linear) -> jax.Array:
            outputs = self._linear(layer).astype(layer.outputs.dtype)
            return self._narrowed(outputs) if any(exact) else outputs

        def site(name: str, values: jax.Array) -> jax.Array:
            return self._narrowed(self._site(name, values))

        def before_linear(name: str, inputs: jax.Array) -> jax.Array:
            return site(FEATURES, inputs) if name == self._survey.output_layer else inputs

        key = context.fold_in(0).key
        taps = Taps(site, linear, self._moments, key, context.training, before_linear)
        taps = taps._replace(earlier_layout=self._adapted.signature.earlier_layout)
        x = through_input_sites(self._rows.x, self._site)
        if learner.compute_dtype is not None:
            leaves, structure = jax.tree.flatten(x)
            pairs = zip(leaves, exact, strict=True)
            narrow = [leaf if holds_ids else self._narrowed(leaf) for leaf, holds_ids in pairs]
            x = jax.tree.unflatten(structure, narrow)
        weights, constants = self._narrowed((self.weights[MODEL], self._adapted.constants))
        values = learner.model.apply(weights, constants, x, taps)
        if learner.adds_head:
            values = flattened(values, length(x), self._adapted.signature.label_axes)
        if learner.compute_dtype is not None:
            values = jax.tree.map(
                lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)), values
            )
        self.trace = self.trace._replace(values=values)

    def features(self, body: Trace | None) -> Trace:
        """Returns the trace up to the head's inputs.

        A precomputed `body` is reused, unless a hook has altered this pass's weights.
        """
        if body is None or self.altered:
            self.body()
        else:
            self.trace = body
        if not self._learner.adds_head:
            return self.trace
        features = self._site(FEATURES, self.trace.values)
        return self.trace._replace(values=features)

    def head(self, features: Any) -> Output:
        """Maps features to the output. With `head=False`, they are the scores already."""
        grid, predictive, scores = None, None, features
        if self._learner.adds_head:
            with self._learner.head.at_precision():
                grid, predictive, scores = self._library_head(features)
        layers = {layer.name: layer for layer in self.trace.layers}
        return Output(grid, layers, predictive, among_classes(scores, self._classes))

    def _library_head(self, features: jax.Array) -> tuple[jax.Array, Any, jax.Array]:
        """Runs the learner's head, and returns its grid, any distribution, and the scores."""
        learner, weights, places = self._learner, self.weights[HEAD], features.shape[:-1]
        flat, rows = by_label(Rows(self._rows.x, None, self._real_places(places)), features)
        constants = self._adapted.constants
        key = self._context.fold_in(_HEAD_STREAM).key
        context = HeadContext(
            learner.objective, constants, self._linear, rows.x, self._classes, rows.mask, key
        )
        self.altered = False
        predictive = learner.head.predictive(weights, flat, context)
        grid: Any = learner.head.apply(weights, flat, context) if predictive is None else None
        check_head(learner.head, len(flat), grid, predictive)
        grid = grid if predictive is None else predictive.mean()[:, None]
        # Most passes read only the scores, and then the grid is never computed.
        scores = None if self.altered else learner.head.direct_scores(weights, flat)
        scores = label_scores(grid) if scores is None else scores
        grid, scores = (array.reshape(*places, *array.shape[1:]) for array in (grid, scores))
        return grid, predictive, scores

    def _real_places(self, places: tuple[int, ...]) -> jax.Array:
        """Marks the real rows, or the real labels where each token or pixel has a weight."""
        weights = label_weights(self._rows)
        return weights > 0 if 1 < weights.ndim <= len(places) else self._rows.mask

    def _narrowed(self, tree: Any) -> Any:
        """Casts a tree's floats to the learner's `compute_dtype`, if it has one.

        Only the body computes in that type. The stored weights, the head and the losses keep
        theirs.
        """
        dtype = self._learner.compute_dtype

        def narrow(leaf: jax.Array) -> jax.Array:
            return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

        return tree if dtype is None else jax.tree.map(narrow, tree)

    def _site(self, name: str, values: jax.Array) -> jax.Array:
        """Serves as `Taps.site`: runs the `at_site` hooks, and records the result."""
        stream = len(self.trace.sites) + 1
        values = self._through_parts("at_site", values, stream, lambda values: (name, values))
        self.trace = self.trace._replace(sites=(*self.trace.sites, (name, values)))
        return values

    def _linear(self, layer: Linear) -> jax.Array:
        """Serves as `Taps.linear`: adds any low-rank change, and runs the `at_linear` hooks."""
        if change := change_of(layer, self._adapted.fast):
            reads_support = self._context.role == "support" and layer.inputs is self._rows.x
            layer = layer._replace(outputs=change.applied_to(layer, reads_support))
        self.trace = self.trace._replace(layers=(*self.trace.layers, layer))
        return self._through_parts(
            "at_linear",
            layer.outputs,
            _WEIGHTS_STREAM + len(self.trace.layers),
            lambda outputs: (layer._replace(outputs=outputs),),
        )

    def _moments(
        self,
        name: str,
        values: jax.Array,
        axes: tuple[int, ...],
        mask: Any,
        averaging: Averaging = Averaging(),  # noqa: B008
    ) -> Moments:
        """Serves as `Taps.moments`: returns and records the statistics for a batch norm layer.

        They are the support set's if the adapted model has those. Otherwise they are the running
        averages where a test-time pass asks for them, and else those of these rows.
        """
        learner, adapted, trace = self._learner, self._adapted, self.trace
        uses_averages = not self._context.training and (
            averaging.wanted or learner.running_averages
        )
        is_outside_transforms = self._transforms == jax.extend.core.get_opaque_trace_state()
        require(
            is_outside_transforms or (learner.transductive and not uses_averages),
            f"The batch norm layer {name} runs under a transform such as jit, remat, scan or vmap, "
            "out of which a task's statistics cannot pass; move it out, or use LayerNorm.",
        )
        shape = tuple(np.delete(values.shape, axes).tolist())
        if adapted.moments is not None:
            moments = adapted.moments[len(trace.moments)]
        else:
            moments = masked_moments(values, axes, self._rows.mask, mask)
            if uses_averages and name in (adapted.averages or ()):
                moments = adapted.averages[name].in_place_of(moments, adapted.step)
        if is_outside_transforms:
            mean, variance = (moment.reshape(shape) for moment in moments)
            measured = name, Measurement(mean, variance, averaging.momentum)
            trace = trace._replace(measured=(*trace.measured, measured))
        self.norms.append((name, shape))
        self.trace = trace._replace(moments=(*trace.moments, moments))
        return moments

    def _through_parts(
        self, hook: str, given: Any, stream: int, arguments: Callable[[Any], tuple[Any, ...]]
    ) -> Any:
        """Passes `given` through one hook of each part in turn, and notes whether any altered it.

        `arguments` makes the hook's arguments from the current values, and `stream` decides its
        key.
        """
        values, stream_context = given, self._context.fold_in(stream)
        for index, (part, part_params) in enumerate(
            zip(self._learner.parts, self.part_params, strict=True)
        ):
            context = for_part(self._adapted, index, stream_context)
            altered = getattr(part, hook)(part_params, *arguments(values), context)
            if altered is not values and hook != "at_weights":
                self.acting[part.name] = None
            values = shaped_like(values, altered, part, hook)
        self.altered |= _differ(values, given)
        return values


def _differ(tree: Any, other: Any) -> bool:
    """Tells whether any leaf of `tree` is not the same object as its counterpart in `other`."""
    return tree is not other and any(map(operator.is_not, *map(jax.tree.leaves, (tree, other))))


def as_held(signature: Signature, weights: Any) -> Any:
    """Rounds float32 master weights to the types that the model holds them in."""
    if not signature.narrow_weights:
        return weights
    return overlay(weights, signature.narrowed(by_name(weights)))


def fixed_body(learner: Learner, adapted: Adapted, rows: Rows, context: Pass) -> Trace | None:
    """Runs the body once for all inner steps to share, or returns None if they cannot.

    They can if only the head adapts, and no hook alters the body's pass.
    """
    if not all(is_under(name, [HEAD]) for name in adapted.fast):
        return None
    run = Run(learner, adapted, rows, context)
    run.body()
    return None if run.altered else run.trace


def extract_features(
    learner: Learner, adapted: Adapted, rows: Rows, context: Pass, body: Trace | None = None
) -> Trace:
    """Runs the network up to its head, and returns the trace, whose `values` are the features."""
    return Run(learner, adapted, rows, context).features(body)


def forward(
    learner: Learner, adapted: Adapted, rows: Rows, context: Pass, body: Trace | None = None
) -> Output:
    """Runs the network on the inputs of `rows`, or only its head if given a `fixed_body`."""
    run = Run(learner, adapted, rows, context)
    return run.head(run.features(body).values)


def objective_score(
    learner: Learner, adapted: Adapted, rows: Rows, context: Pass, scores: Any
) -> Score:
    """Returns the objective's losses and metric for these `scores`, without the parts' terms."""
    objective = learner.objective_for(context.role)

    def model(x: Any, mask: Any = None) -> Any:
        x = jax.tree.map(jnp.asarray, x)
        mask = rows.mask if mask is None and length(x) == len(rows.mask) else real_rows(x, mask)
        # Padding stays in place, where a derivative in these inputs expects it.
        inputs = Rows(network_inputs(x), None, mask, classes=rows.classes)
        return forward(learner, adapted, inputs, context).scores

    if type(objective) is Classification and is_array(rows.y) and rows.y.dtype.kind in "iu":
        return score_by_numbers(objective.ways, scores, rows)
    check_absent_classes(objective, scores, rows)
    key = context.fold_in(_OBJECTIVE_STREAM).key if objective.calls_model else None
    return objective.score(scores, rows, model, key)


def score_rows(
    learner: Learner, adapted: Adapted, rows: Rows, context: Pass, body: Trace | None = None
) -> tuple[jax.Array, jax.Array, Trace]:
    """Runs a pass, and returns the mean loss with the parts' terms, the metric, and the trace."""
    run, weights = Run(learner, adapted, rows, context), label_weights(rows)
    output = run.head(run.features(body).values)
    losses, metric = objective_score(learner, adapted, rows, context, output.scores)
    losses = jnp.zeros_like(losses) if learner.backbone.brings_loss else losses
    places, separate_terms = losses.shape if output.grid is None else output.grid.shape[:-2], []
    for index, (part, part_params) in enumerate(zip(learner.parts, run.part_params, strict=True)):
        term = part.row_loss(
            part_params, output, rows, for_part(adapted, index, context.fold_in(_LOSS_STREAM))
        )
        if jnp.shape(loss_term(term, part, "row_loss", places)) in ((), losses.shape):
            losses += term
        else:
            separate_terms.append(label_mean(jnp.asarray(term), weights))
    return sum(separate_terms, label_mean(losses, weights)), metric, run.trace
