"""Builds a learner's first state, and tells whether a state is one of this learner's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.contexts import Layout
from metadeconf.devices import on_every_device
from metadeconf.episodes import Episodes, Rows, masked_moments
from metadeconf.errors import require
from metadeconf.forward import flattened
from metadeconf.head import Surroundings
from metadeconf.inner_update import adaptable_weights, fixed_rates, init_step_rates
from metadeconf.inputs import checked_episodes, checked_key, encode_episodes, signature_of
from metadeconf.model import FEATURES, HIDDEN, INPUT, Linear, Taps
from metadeconf.settings import Learner
from metadeconf.state import Adapted, Signature, State
from metadeconf.weights import HEAD, MODEL, by_name, in_model, is_under


def init(learner: Learner, key: jax.Array, episodes: Episodes) -> State:
    """Draws the initial parameters. `episodes` is an example batch, which sets the shapes."""
    return _init(learner, checked_key(key), checked_episodes(learner, episodes, None))


@functools.lru_cache(maxsize=64)
def abstract_state(learner: Learner, signature: Signature) -> State:
    """A state's shapes, without data or computation. Fails as `init` would on such data."""
    labels = np.zeros((1, 1), int)
    y = labels if learner.objective.ways else np.zeros((1, 1, signature.outputs))
    rows = Rows(np.zeros((1, 1, *signature.row_shape), signature.dtype), y, bins=labels)
    return jax.eval_shape(lambda: init(learner, jax.random.key(0), Episodes(rows, rows)))


def checked_signature(learner: Learner, state: Any, kind: type[State | Adapted]) -> Signature:
    source = "md.init or md.meta_step" if kind is State else "md.adapt(learner, state, support)"
    require(
        isinstance(state, kind), f"Expected the result of {source}, not a {type(state).__name__}."
    )
    expected = abstract_state(learner, state.signature)
    require(
        expected.signature.outputs == state.signature.outputs
        and _outline(expected.params) == _outline(state.params),
        "The state was built for another learner; pass the one that md.init was given.",
    )
    return state.signature


def fitted_episodes(learner: Learner, state: State, episodes: Episodes) -> Episodes:
    """Returns `episodes` as arrays, once they, the state and the learner are known to fit."""
    return checked_episodes(learner, episodes, checked_signature(learner, state, State))


def _outline(params: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(params)
    return structure, [np.shape(leaf) for leaf in leaves]


@functools.partial(jax.jit, static_argnums=0)
def _init(learner: Learner, key: jax.Array, episodes: Episodes) -> State:
    signature = signature_of(learner, episodes.support)
    task = jax.tree.map(lambda leaf: leaf[0], encode_episodes(learner, episodes))
    model_key, head_key, parts_key = jax.random.split(key, 3)
    layout, constants = _init_network(learner, model_key, head_key, task, signature.outputs)

    # The backbone comes last, since regularizers may hold weights back from it.
    own = [
        part.init(jax.random.fold_in(parts_key, index), layout)
        for index, part in enumerate(learner.regularizers, start=1)
    ]
    _check_not_adapted(learner, layout.weights, own)
    adaptable = adaptable_weights(learner, {"weights": layout.weights, "parts": [None, *own]})
    rates = fixed_rates(learner.inner, adaptable)
    first = learner.backbone.init(jax.random.fold_in(parts_key, 0), layout._replace(rates=rates))
    step_rates = init_step_rates(learner.inner, learner.backbone.start(first, adaptable))
    # A weakly typed leaf would change type in the first update, and compile the step twice.
    params = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)),
        {"weights": layout.weights, "parts": [first, *own], "rates": step_rates},
    )
    step, optimizer_state = jnp.zeros((), jnp.int32), learner.optimizer.init(params)
    state = State(step, params, constants, optimizer_state, signature, tuple(layout.sites))
    return on_every_device(learner.devices, state)


def _init_network(
    learner: Learner, model_key: jax.Array, head_key: jax.Array, task: Episodes, outputs: int
) -> tuple[Layout, Any]:
    rows = task.query if len(task.query.x) else task.support
    sites: dict[str, tuple[int, ...]] = {}
    layers: dict[str, tuple[int, ...]] = {}
    visited: list[str] = []

    def site(name: str, values: jax.Array) -> jax.Array:
        sites[name] = values.shape[1:]
        visited.append(name)
        return values

    def linear(layer: Linear) -> jax.Array:
        layers[layer.name] = layer.kernel_shape
        return layer.outputs

    taps = Taps(
        site=site,
        linear=linear,
        moments=lambda values, axes: masked_moments(values, axes, rows.mask),
        key=model_key,
        training=False,
    )
    model, constants = learner.model.init(site(INPUT, rows.x), taps)

    def run_model() -> jax.Array:
        visited.clear()
        features = learner.model.apply(model, constants, rows.x, taps)
        _check_site_names(visited)
        return site(FEATURES, flattened(features, len(rows.x)))

    features = jax.eval_shape(run_model)
    head = learner.head.init(head_key, features, outputs)
    if head is not None:
        around = Surroundings(learner.objective, constants, linear, rows.x)
        jax.eval_shape(lambda values: learner.head.apply(head, values, around), features)
    return Layout({MODEL: model, HEAD: head}, sites, layers, task, learner.objective, {}), constants


def _check_site_names(names: list[str]) -> None:
    for name in names:
        require(
            name not in (INPUT, FEATURES, HIDDEN) and names.count(name) == 1,
            f"The site name {name!r} is reserved, or a pass meets it twice; give each place a "
            f"Site of its own, named other than {INPUT}, {FEATURES} and {HIDDEN}.",
        )


def _check_not_adapted(learner: Learner, weights: Any, own: list[Any]) -> None:
    for part, its_own in zip(learner.regularizers, own, strict=True):
        held = part.not_adapted(its_own)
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
