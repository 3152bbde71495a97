"""Builds a learner's first state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf._engine.forward import flattened
from metadeconf._engine.inner_update import adaptable_weights, fixed_rates, init_step_rates
from metadeconf._engine.input_checks import encode_episodes
from metadeconf._engine.speed.compiling import Effort, program
from metadeconf._engine.speed.devices import on_every_device
from metadeconf._engine.survey import survey
from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Episodes, by_label, length
from metadeconf.base.errors import require
from metadeconf.base.head import HeadContext
from metadeconf.base.learner import Learner
from metadeconf.base.model import (
    FEATURES,
    HIDDEN,
    INPUT,
    Linear,
    is_input,
    plain_taps,
    through_input_sites,
)
from metadeconf.base.parts import Need
from metadeconf.base.signature import Signature
from metadeconf.base.state import State
from metadeconf.base.weight_names import HEAD, MODEL, by_name, in_model, is_under


@functools.lru_cache(maxsize=64)
def abstract_state(learner: Learner, signature: Signature) -> State:
    """Returns a state's shapes, without data or computation. Fails as `init` would on such data."""
    rows = signature.example(learner.objective)
    return jax.eval_shape(lambda: first_state(learner, jax.random.key(0), Episodes(rows, rows)))


@program(Effort.BRIEF, static_argnums=0)
def first_state(learner: Learner, key: jax.Array, episodes: Episodes) -> State:
    """Builds the first state from episodes that have been checked."""
    signature = Signature.of(learner.objective, episodes.query)
    encoded = encode_episodes(learner.objective, episodes, learner.head.groups)
    task = jax.tree.map(lambda leaf: leaf[0], encoded)
    model_key, head_key, parts_key = jax.random.split(key, 3)
    layout, constants = _init_network(learner, model_key, head_key, task, signature)
    _check_labels(learner, layout, signature)

    # The backbone comes last, since regularizers may hold weights back from it.
    part_params = [
        part.init(jax.random.fold_in(parts_key, index), layout)
        for index, part in enumerate(learner.regularizers, start=1)
    ]
    _check_not_adapted(learner, layout.weights, part_params)
    adaptable = adaptable_weights(
        learner, {"weights": layout.weights, "parts": [None, *part_params]}
    )
    rates = fixed_rates(learner.inner, adaptable)
    first = learner.backbone.init(jax.random.fold_in(parts_key, 0), layout._replace(rates=rates))
    step_rates = init_step_rates(learner.inner, learner.backbone.start(first, adaptable))
    params = _strongly_typed(
        {"weights": layout.weights, "parts": [first, *part_params], "rates": step_rates}
    )
    step, optimizer_state = (
        jnp.zeros((), jnp.int32),
        _strongly_typed(learner.optimizer.init(params)),
    )
    state = State(
        step, params, _strongly_typed(constants), optimizer_state, signature, tuple(layout.sites)
    )
    return on_every_device(learner.devices, state)


def _strongly_typed(tree: Any) -> Any:
    """A weakly typed leaf would change type in the first update, and compile the step twice."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)


def _init_network(
    learner: Learner,
    model_key: jax.Array,
    head_key: jax.Array,
    task: Episodes,
    signature: Signature,
) -> tuple[Layout, Any]:
    rows = task.query if length(task.query.x) else task.support
    sites: dict[str, tuple[int, ...]] = {}
    layers: dict[str, tuple[int, ...]] = {}
    visited: list[str] = []
    output_layer = survey(learner, signature.inputs).output_layer

    def record(name: str, values: jax.Array) -> jax.Array:
        sites[name] = values.shape[1:]
        return values

    def site(name: str, values: jax.Array) -> jax.Array:
        visited.append(name)
        return record(name, values)

    def linear(layer: Linear) -> jax.Array:
        layers[layer.name] = layer.kernel_shape
        return layer.outputs

    def before_linear(name: str, inputs: jax.Array) -> jax.Array:
        return record(FEATURES, inputs) if name == output_layer else inputs

    taps = plain_taps(rows.mask, model_key)
    model, constants = learner.model.init(through_input_sites(rows.x, record), taps)
    taps = taps._replace(site=site, linear=linear, before_linear=before_linear, training=True)

    def run_model() -> Any:
        outputs = learner.model.apply(model, constants, rows.x, taps)
        _check_site_names(visited)
        if learner.adds_head:
            outputs = record(FEATURES, flattened(outputs, length(rows.x), signature.label_axes))
            return by_label(rows._replace(y=None, bins=None, weights=None), outputs)
        return None

    flat, head = jax.eval_shape(run_model), None
    if learner.adds_head:
        require(
            signature.outputs,
            "The labels do not say how many outputs the head needs; give md.objective its outputs "
            "or ways, or for one target pass y[..., None].",
        )
        head = learner.head.init(head_key, flat[0], signature.outputs)

    def run_head(features: jax.Array, labelled: Any) -> jax.Array:
        context = HeadContext(learner.objective, constants, linear, labelled.x)
        return learner.head.apply(head, features, context)

    if head is not None:
        jax.eval_shape(run_head, *flat)
    weights = {MODEL: model, HEAD: head}
    return Layout(
        weights, sites, layers, task, learner.objective, {}, signature.label_axes
    ), constants


def _check_labels(learner: Learner, layout: Layout, signature: Signature) -> None:
    if Need.INNER_STEPS in learner.backbone.lacks:
        name, y = learner.backbone.name, layout.task.query.y
        layout.check_dense_labels(name)
        require(
            y.ndim > 1 and y.shape[-1] == signature.outputs,
            f"{name} fits an output to each target, so it needs labels of [rows, "
            f"{signature.outputs}]; choose a backbone that takes gradient steps.",
        )


def _check_site_names(names: list[str]) -> None:
    for name in names:
        require(
            name not in (FEATURES, HIDDEN) and not is_input(name) and names.count(name) == 1,
            f"The site name {name!r} is reserved, or a pass meets it twice; give each place a "
            f"Site of its own, named other than {INPUT}, {FEATURES} and {HIDDEN}.",
        )


def _check_not_adapted(learner: Learner, weights: Any, part_params: list[Any]) -> None:
    for part, params in zip(learner.regularizers, part_params, strict=True):
        held = part.not_adapted(params)
        require(
            not isinstance(held, str)
            and all(any(is_under(name, [layer]) for name in by_name(weights)) for layer in held),
            f"{part.name}.not_adapted must list layers by their full names, as layout.layers has "
            'them, such as ["model/Dense_0"].',
        )
    modules = dict.fromkeys(name.split("/")[0] for name in by_name(weights[MODEL]))
    for pattern in learner.inner.not_adapted:
        require(
            any(is_under(name, [in_model([pattern])]) for name in by_name(weights)),
            f"not_adapted has {pattern!r}, which names no weight; the model has "
            f"{', '.join(modules) or 'none'}.",
        )
