"""Builds the learner that an `Architecture` describes."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import metadeconf as md
from metadeconf.auto.predictors.architecture import Architecture, Call
from metadeconf.auto.predictors.input_noise import InputNoise
from metadeconf.base.codec import decode, encode


def _mlp(activation: str, spare: int, **settings: Any) -> nn.Module:
    """Builds a multilayer perceptron that ignores the last `spare` inputs."""
    network = md.models.mlp(activation={"relu": nn.relu, "silu": nn.silu}[activation], **settings)
    return nn.Sequential([lambda x: x[:, :-spare], network]) if spare else network


# A stored model can name these, and nothing else.
_FACTORIES: dict[str, Callable[..., Any]] = {
    "mlp": _mlp,
    "convnet": md.models.convnet,
    "input_noise": InputNoise,
    **{
        factory.__name__: factory
        for factory in (
            *(md.maml, md.anil, md.meta_sgd, md.t_net, md.ridge, md.protonet),
            *(md.gaussian_process, md.mixture, md.task_prior),
            *(md.query_dropout, md.bins, md.feature_swap, md.label_scale, md.mlti, md.metamix),
        )
    },
}


def learner_of(architecture: Architecture) -> md.Learner:
    """Returns the learner that an architecture describes.

    Equal architectures give the same object, and so share their compiled programs.
    """
    return _learner(json.dumps(encode(architecture), sort_keys=True))


def built(call: Call) -> Any:
    """Builds a network, a backbone or a regularizer, by calling the factory that `call` names."""
    name, settings = call
    return _FACTORIES[name](**settings)


class ParameterAverage(NamedTuple):
    """A moving average of the parameters, which predicts better than the last ones."""

    steps: jax.Array
    params: Any


def averaged_params(state: md.State) -> Any:
    """Returns the moving average of the parameters, which the optimizer's state holds."""
    return state.optimizer_state[-1].params


def adjusted(state: md.State, pace: float, noise: float) -> md.State:
    """Writes the settings of the cures `slow` and `noise` into a training state.

    `pace` multiplies the network's learning rate, and `noise` is the strength of `InputNoise`. They
    are data and not constants, so that variants of a method share one compiled program.
    """
    settings = {"step_size": pace, "strength": noise}

    def adjust(path: Any, leaf: jax.Array) -> Any:
        value = settings.get(getattr(path[-1], "key", ""))
        return leaf if value is None else np.full(leaf.shape, value, leaf.dtype)

    parts = jax.tree.map_with_path(adjust, state.params["parts"])
    return state.replace(
        params=state.params | {"parts": parts},
        optimizer_state=jax.tree.map_with_path(adjust, state.optimizer_state),
    )


@functools.lru_cache(maxsize=64)
def _learner(text: str) -> md.Learner:
    """Builds the learner from an `Architecture` in JSON, which serves as the cache's key."""
    architecture = decode(json.loads(text))
    return md.learner(
        built(architecture.network),
        md.classification(architecture.ways) if architecture.ways else md.regression(),
        backbone=built(architecture.backbone),
        regularizers=list(map(built, architecture.regularizers)),
        optimizer=_optimizer(**architecture.outer),
        inner=md.InnerLoop(**architecture.inner),
    )


def _optimizer(
    rate: float,
    steps: int,
    final_share: float,
    clip: float,
    decay: float,
    memory: float,
) -> optax.GradientTransformation:
    """Builds Adam with gradient clipping, a cosine schedule and a moving average of the parameters.

    The rate falls to its `final_share`. Only the network's weights decay. The network, and the
    weights that read its features, move at the pace that `adjusted` sets.
    """
    schedule = optax.cosine_decay_schedule(rate, steps, final_share)
    decayed = {"weights": True, "parts": False, "rates": False}
    return optax.chain(
        # On one flat vector, these compile and run far more quickly than on each array.
        optax.flatten(optax.chain(optax.clip_by_global_norm(clip), optax.scale_by_adam(b2=0.99))),
        optax.add_decayed_weights(decay, decayed),
        optax.masked(optax.inject_hyperparams(optax.scale)(step_size=1.0), _on_features),
        optax.scale_by_learning_rate(schedule),
        _averaging(memory),
    )


def _on_features(params: Any) -> Any:
    """Marks the network's parameters, and those of the backbone that read its features."""
    names = ("kernel", "bias", "mean", "amplitude", "noise", "basis", "zeros_by_row")
    return jax.tree.map_with_path(lambda path, _: getattr(path[-1], "key", None) in names, params)


def _averaging(memory: float) -> optax.GradientTransformation:
    """Returns a transformation that passes updates on, and keeps a `ParameterAverage`.

    `memory` is the decay of that exponential moving average.
    """

    def update(
        updates: Any, average: ParameterAverage, params: Any
    ) -> tuple[Any, ParameterAverage]:
        # The memory starts short, so that the random first weights are soon forgotten.
        step_size = jnp.maximum(1 - memory, 5 / (average.steps + 5))
        latest = optax.apply_updates(params, updates)
        mean = optax.incremental_update(latest, average.params, step_size)
        return updates, ParameterAverage(average.steps + 1, mean)

    return optax.GradientTransformation(
        lambda params: ParameterAverage(jnp.int32(0), params), update
    )  # type: ignore[arg-type]
