"""Builds a learner's initial state, and checks that its parts fit the model and the data."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metadeconf._engine.averages import FirstAverages
from metadeconf._engine.encoding import encode_rows
from metadeconf._engine.forward import flattened
from metadeconf._engine.inner_update import (
    adaptable_weights,
    fixed_rates,
    full_names,
    init_step_rates,
)
from metadeconf._engine.meshes import (
    device_mesh,
    first_specs,
    mesh_context,
    mesh_of,
    on_mesh,
    shardings_on,
    with_automatic_axes,
)
from metadeconf._engine.speed.compiling import CompileEffort, is_eager, program
from metadeconf._engine.speed.devices import on_every_device
from metadeconf._engine.survey import survey
from metadeconf.base.closed_form import ClosedForm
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
from metadeconf.base.signature import Signature
from metadeconf.base.state import State
from metadeconf.base.weight_names import (
    HEAD,
    MODEL,
    Named,
    by_name,
    is_under,
    overlay,
    shapes_of,
)

# The names under which a state holds the model's weights and its constants.
_MODEL_WEIGHTS, _CONSTANTS = f"params/weights/{MODEL}", "constants"


@functools.lru_cache(maxsize=64)
def abstract_state(learner: Learner, signature: Signature) -> State:
    """Returns a state's shapes, without data or computation. Fails as `init` would on such data."""
    rows = signature.example(learner.objective)
    build = functools.partial(_build_state, learner, signature.earlier_layout)
    arguments = shapes_of(
        (existing_model_arrays(learner, signature), jax.random.key(0), Episodes(rows, rows))
    )
    return shapes_of(with_automatic_axes(lambda: jax.eval_shape(build, *arguments)))


@functools.lru_cache(maxsize=64)
def existing_model_arrays(learner: Learner, signature: Signature) -> Named:
    """Returns the model's existing arrays, such as pretrained weights, by their names in a state.

    These are the arrays that stay concrete when the model's `init` is traced.
    """
    found: Named = {}

    def collect(x: Any, key: jax.Array) -> None:
        taps = plain_taps(1, key)._replace(earlier_layout=signature.earlier_layout)
        named = by_name(
            dict(zip((_MODEL_WEIGHTS, _CONSTANTS), learner.model.init(x, taps), strict=True))
        )
        found.update(
            (name, leaf)
            for name, leaf in named.items()
            if isinstance(leaf, np.ndarray | jax.Array) and not isinstance(leaf, jax.core.Tracer)
        )

    arguments = shapes_of((signature.inputs.zeros(1), jax.random.key(0)))
    with_automatic_axes(lambda: jax.eval_shape(collect, *arguments))
    return found


def first_state(
    learner: Learner, key: jax.Array, episodes: Episodes, earlier_layout: bool = False
) -> State:
    """Builds the first state from episodes that have been checked."""
    signature = Signature.of(learner.objective, episodes.query)
    signature = signature._replace(earlier_layout=earlier_layout)
    with mesh_context(learner, episodes):
        # As arguments, pretrained weights keep their shardings, and stay out of the program's text.
        model_arrays, specs = existing_model_arrays(learner, signature), {}
    with mesh_context(learner, model_arrays, episodes):
        if mesh_of(learner, model_arrays, episodes):
            specs = first_specs(abstract_state(learner, signature), model_arrays)
        # The state shares a frozen base with the model, since a program would copy it.
        shared = {name: model_arrays[name] for name in model_arrays if name.startswith(_CONSTANTS)}
        shared = shared if is_eager() and not learner.devices else {}
        settings = (learner, earlier_layout, tuple(specs.items()), tuple(shared))
        state = _first_state(*settings, model_arrays, key, episodes)
        if not shared:
            return state
        mesh = device_mesh()
        placed = jax.device_put(shared, mesh and shardings_on(mesh, shared, specs))
        return overlay(state, placed)


@program(CompileEffort.BRIEF, static_argnums=(0, 1, 2, 3))
def _first_state(
    learner: Learner, earlier_layout: bool, specs: Any, shared: tuple[str, ...], *arguments: Any
) -> State:
    """The compiled part of `first_state`, with a zero in place of each of the `shared` arrays."""

    def build(*arguments: Any) -> State:
        state = _build_state(learner, earlier_layout, *arguments)
        return on_every_device(
            learner.devices, overlay(state, dict.fromkeys(shared, jnp.zeros(())))
        )

    return on_mesh(learner, build, *arguments, specs=dict(specs))


def _build_state(
    learner: Learner, earlier_layout: bool, model_arrays: Named, key: jax.Array, episodes: Episodes
) -> State:
    """Initialises the network, the parts, the learned inner rates and the outer optimizer."""
    signature = Signature.of(learner.objective, episodes.query)
    signature = signature._replace(earlier_layout=earlier_layout)
    task = Episodes._make(
        encode_rows(learner.objective, rows, learner.head.groups)
        for rows in jax.tree.map(lambda leaf: leaf[0], episodes)
    )
    model_key, head_key, parts_key = jax.random.split(key, 3)
    layout, constants, averages = _init_network(
        learner, model_arrays, model_key, head_key, task, signature
    )
    # The state keeps float32 copies, since inner and outer steps are too small to change a weight
    # of 16 bits.
    named = by_name(layout.weights)
    narrow = {name: leaf for name, leaf in named.items() if _is_narrow(leaf)}
    layout = layout._replace(weights=overlay(layout.weights, optax.tree.cast(narrow, jnp.float32)))
    narrow_types = tuple((name, leaf.dtype.name) for name, leaf in narrow.items())
    signature = signature._replace(narrow_weights=narrow_types)
    _check_labels(learner, layout, signature)

    # The backbone comes last, since regularizers may exclude weights from adaptation.
    part_params = [
        part.init(jax.random.fold_in(parts_key, index), layout)
        for index, part in enumerate(learner.regularizers, start=1)
    ]
    _check_not_adapted(learner, layout.weights, part_params)
    adaptable = adaptable_weights(
        learner, {"weights": layout.weights, "parts": [None, *part_params]}
    )
    rates = fixed_rates(learner.inner, adaptable)
    backbone_params = learner.backbone.init(
        jax.random.fold_in(parts_key, 0), layout._replace(rates=rates)
    )
    step_rates = init_step_rates(learner.inner, learner.backbone.start(backbone_params, adaptable))
    params = _strongly_typed(
        {"weights": layout.weights, "parts": [backbone_params, *part_params], "rates": step_rates}
    )
    step, optimizer_state = (
        jnp.zeros((), jnp.int32),
        _strongly_typed(learner.optimizer.init(params)),
    )
    constants, sites = _strongly_typed(constants), tuple(layout.sites)
    return State(step, params, constants, optimizer_state, signature, sites, averages)


def _is_narrow(leaf: Any) -> bool:
    """Tells whether an array holds floats of fewer than 32 bits."""
    dtype = jnp.result_type(leaf)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _strongly_typed(tree: Any) -> Any:
    """Gives each leaf a definite dtype, in place of the weak type of a Python number.

    A weakly typed leaf would change type in the first update, and the step would compile twice.
    """
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)


def _init_network(
    learner: Learner,
    model_arrays: Named,
    model_key: jax.Array,
    head_key: jax.Array,
    task: Episodes,
    signature: Signature,
) -> tuple[Layout, Any, Any]:
    """Initialises the model and the head, and traces a pass to record the sites and layers.

    Returns the layout, the model's constants, and batch norm's running averages.
    """
    rows = task.query if length(task.query.x) else task.support
    sites: dict[str, tuple[int, ...]] = {}
    layers: dict[str, tuple[int, ...]] = {}
    visited: list[str] = []
    output_layer = survey(learner, signature).output_layer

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

    plain = plain_taps(rows.mask, model_key)._replace(earlier_layout=signature.earlier_layout)
    drawn = learner.model.init(through_input_sites(rows.x, record), plain)
    variables = overlay(dict(zip((_MODEL_WEIGHTS, _CONSTANTS), drawn, strict=True)), model_arrays)
    model, constants = variables[_MODEL_WEIGHTS], variables[_CONSTANTS]
    norms = FirstAverages(plain.moments, max(learner.train_steps, 1))
    taps = plain._replace(
        site=site, linear=linear, moments=norms.moments, before_linear=before_linear, training=True
    )
    # Only the shapes and the layers' stored averages are used, so the pass is never computed.
    outputs, head = learner.model.apply(model, constants, rows.x, taps), None
    _check_site_names(visited)
    if learner.adds_head:
        outputs = record(FEATURES, flattened(outputs, length(rows.x), signature.label_axes))
        flat = shapes_of(by_label(rows._replace(y=None, bins=None, weights=None), outputs))
        require(
            signature.outputs or not _needs_outputs(learner),
            "The labels do not say how many outputs the head needs; give md.objective its outputs "
            "or ways, or for one target pass y[..., None].",
        )
        head = learner.head.init(head_key, flat[0], signature.outputs)

    def run_head(features: jax.Array, labelled: Any) -> jax.Array:
        context = HeadContext(
            learner.objective, constants, linear, labelled.x, None, labelled.mask, head_key
        )
        return learner.head.apply(head, features, context)

    if head is not None:
        jax.eval_shape(run_head, *flat)
    weights = {MODEL: model, HEAD: head}
    layout = Layout(weights, sites, layers, task, learner.objective, {}, signature.label_axes)
    return layout, constants, norms.averages or None


def _needs_outputs(learner: Learner) -> bool:
    """Tells whether the head must be told its number of outputs. A closed form may know it."""
    return not isinstance(learner.backbone, ClosedForm) or learner.backbone.fits_targets


def _check_labels(learner: Learner, layout: Layout, signature: Signature) -> None:
    """Refuses labels that a closed-form backbone cannot fit with one output for each target."""
    if isinstance(learner.backbone, ClosedForm) and learner.backbone.fits_targets:
        name, y = learner.backbone.name, layout.task.query.y
        layout.check_dense_labels(name)
        require(
            y.ndim > 1 and y.shape[-1] == signature.outputs,
            f"{name} fits an output to each target, so it needs labels of [rows, "
            f"{signature.outputs}]; choose a backbone that takes gradient steps.",
        )


def _check_site_names(names: list[str]) -> None:
    """Refuses a site name that is reserved, or that one pass meets twice."""
    for name in names:
        require(
            name not in (FEATURES, HIDDEN) and not is_input(name) and names.count(name) == 1,
            f"The site name {name!r} is reserved, or a pass meets it twice; give each place a "
            f"Site of its own, named other than {INPUT}, {FEATURES} and {HIDDEN}.",
        )


def _check_not_adapted(learner: Learner, weights: Any, part_params: list[Any]) -> None:
    """Refuses a `not_adapted` entry, of a regularizer or the inner loop, that names no weight."""
    for part, params in zip(learner.regularizers, part_params, strict=True):
        excluded = part.not_adapted(params)
        require(
            not isinstance(excluded, str)
            and all(
                any(is_under(name, [layer]) for name in by_name(weights)) for layer in excluded
            ),
            f"{part.name}.not_adapted must list layers by their full names, as layout.layers has "
            'them, such as ["model/Dense_0"].',
        )
    modules = dict.fromkeys(name.split("/")[0] for name in by_name(weights[MODEL]))
    for pattern in learner.inner.not_adapted:
        require(
            any(is_under(name, full_names(pattern)) for name in by_name(weights)),
            f"not_adapted has {pattern!r}, which names no weight; the model has "
            f"{', '.join(modules) or 'none'}.",
        )
