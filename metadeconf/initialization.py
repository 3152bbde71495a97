"""Builds a learner's first state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metadeconf.episodes import Episodes, Rows
from metadeconf.forward import extract_features, masked_moments
from metadeconf.head import init_head
from metadeconf.inputs import checked_episodes, checked_key, encode_episodes, signature_of
from metadeconf.model import Taps
from metadeconf.parts import Layout
from metadeconf.settings import Learner
from metadeconf.state import Signature, State


def init(learner: Learner, key: jax.Array, episodes: Episodes) -> State:
    """Draws the initial parameters. `episodes` is an example batch, which sets the shapes."""
    return _init(learner, checked_key(key), checked_episodes(learner, episodes, None))


def abstract_state(learner: Learner, signature: Signature) -> State:
    """A state's shapes, without data or computation. Fails as `init` would on such data."""
    labels = np.zeros((1, 1), int)
    y = labels if learner.objective.ways else np.zeros((1, 1, signature.outputs))
    rows = Rows(jnp.zeros((1, 1, *signature.row_shape), signature.dtype), y, bins=labels)
    return jax.eval_shape(lambda: init(learner, jax.random.key(0), Episodes(rows, rows)))


@functools.partial(jax.jit, static_argnums=0)
def _init(learner: Learner, key: jax.Array, episodes: Episodes) -> State:
    signature = signature_of(learner, episodes.support)
    task = jax.tree.map(lambda leaf: leaf[0], encode_episodes(learner, episodes))
    x, mask = task.query.x, task.query.mask
    model_key, head_key, parts_key = jax.random.split(key, 3)
    sites: dict[str, tuple[int, ...]] = {}

    def record(name: str, values: jax.Array) -> jax.Array:
        sites[name] = values.shape[1:]
        return values

    taps = Taps(
        site=lambda name, values: values,
        moments=lambda values, axes: masked_moments(values, axes, mask),
        key=model_key,
        training=False,
    )
    model, constants = learner.model.init(x, taps)

    def features(model: Any) -> jax.Array:
        recording = taps._replace(site=record)
        return extract_features(
            lambda rows: learner.model.apply(model, constants, rows, recording), x, recording
        )

    head = init_head(
        head_key, jax.eval_shape(features, model), learner.head_groups, signature.outputs
    )
    layout = Layout({"model": model, "head": head}, sites, task)
    own = [
        part.init(jax.random.fold_in(parts_key, index), layout)
        for index, part in enumerate(learner.parts)
    ]
    # A weakly typed leaf would change type in the first update, and compile the step twice.
    params = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)),
        {"weights": layout.weights, "parts": own},
    )
    step = jnp.zeros((), jnp.int32)
    return State(step, params, constants, learner.optimizer.init(params), signature)
