"""MR-MAML, which limits the information in an encoder."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.contexts import Layout, Output, Pass
from metadeconf.base.episodes import Rows
from metadeconf.base.errors import require, require_count, require_number
from metadeconf.base.model import Linear
from metadeconf.base.parts import Need, Regularizer
from metadeconf.base.weight_names import by_name, is_under, overlay


def kl_to_unit_normal(mean: jax.Array, deviation: jax.Array) -> jax.Array:
    """Returns the KL divergence of N(mean, deviation²) from N(0, 1), entry by entry."""
    # A learned deviation can underflow to 0.
    floor = jnp.finfo(deviation.dtype).tiny
    return (mean**2 + deviation**2 - 1) / 2 - jnp.log(deviation + floor)


@dataclasses.dataclass(frozen=True)
class StochasticEncoder(Regularizer):
    """The base of both forms of MR-MAML, whose encoder is noisy and never adapted.

    The encoder is the model's first `encoder_layers` linear layers. A subclass's parameters are a
    dict whose keys are the names of those layers.
    """

    weight: float
    encoder_layers: int

    needs = frozenset({Need.QUERY_LOSS})

    def __post_init__(self) -> None:
        require_number("The weight of the KL term", self.weight)
        require_count("encoder_layers", self.encoder_layers)

    def encoder(self, layout: Layout) -> list[str]:
        """Returns the names of the encoder's layers."""
        layers = layout.model_layers(self.name)
        require(
            self.encoder_layers <= len(layers),
            f"encoder_layers is {self.encoder_layers}, but the model has {len(layers)} linear "
            "layers; ask for no more than that.",
        )
        return layers[: self.encoder_layers]

    def not_adapted(self, params: Any) -> Iterable[str]:
        return params


@dataclasses.dataclass(frozen=True)
class MrWeights(StochasticEncoder):
    """The regularizer that `mr_weights` builds.

    Its parameters are the standard deviations of the encoder's kernel entries, before a softplus.
    """

    deviation: float

    def init(self, key: jax.Array, layout: Layout) -> Any:
        raw_deviation = math.log(math.expm1(self.deviation))
        params = {
            layer: {
                name: jnp.full_like(kernel, raw_deviation)
                for name, kernel in by_name(layout.weights).items()
                if is_under(name, [f"{layer}/kernel"])
            }
            for layer in self.encoder(layout)
        }
        require(
            all(params.values()), "mr_weights needs an encoder that learns, and this one is frozen."
        )
        return params

    def at_weights(self, params: Any, weights: Any, context: Pass) -> Any:
        if not context.training:
            return weights
        means, drawn = by_name(weights), {}
        for index, (name, deviation) in enumerate(_deviations(params).items()):
            noise = jax.random.normal(context.fold_in(index).key, deviation.shape, deviation.dtype)
            drawn[name] = means[name] + deviation * noise
        return overlay(weights, drawn)

    def penalty(self, params: Any, weights: Any) -> jax.Array | float:
        means = by_name(weights)
        return self.weight * sum(
            kl_to_unit_normal(means[name], deviation).sum()
            for name, deviation in _deviations(params).items()
        )


class MrActivations(StochasticEncoder):
    """The regularizer that `mr_activations` builds.

    Its parameters are a twin of the encoder's last layer, and None for each earlier layer.
    """

    def init(self, key: jax.Array, layout: Layout) -> Any:
        *before, last = self.encoder(layout)
        shape = layout.layers[last]
        twin = {
            "kernel": jax.nn.initializers.lecun_normal()(key, shape, layout.dtype),
            "bias": jnp.zeros(shape[-1], layout.dtype),
        }
        return dict.fromkeys(before) | {last: twin}

    def at_linear(self, params: Any, layer: Linear, context: Pass) -> jax.Array:
        mean = layer.outputs
        if not (context.training and params.get(layer.name)):
            return mean
        noise = jax.random.normal(context.key, mean.shape, mean.dtype)
        return mean + _code_deviation(params, layer) * noise

    def row_loss(self, params: Any, output: Output, rows: Rows, context: Pass) -> jax.Array | float:
        if context.role == "support":
            return 0.0
        (layer,) = (output.layers[name] for name in params if params[name])
        divergence = kl_to_unit_normal(layer.outputs, _code_deviation(params, layer))
        return self.weight * divergence.reshape(len(rows.mask), -1).mean(1)


def mr_weights(
    weight: float = 5e-5, *, encoder_layers: int = 1, deviation: float = 1e-3
) -> Regularizer:
    """Limits what the encoder's weights can store: they are noisy, and pulled toward N(0, 1).

    The encoder is never adapted. Its kernels are drawn anew in each training pass, and their means
    serve at test time.

    Its paper averages draws at test time, and starts without noise. The encoder is its linear
    layers, so batch norm between them adapts unless `not_adapted` names it.

    Args:
        weight: β, the weight of the KL divergence, which is summed over the kernels' entries.
        encoder_layers: How many of the model's first linear layers form the encoder.
        deviation: The noise's first standard deviation. It is meta-learned for each entry.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.zeros((1, 1, 1)))  # One task: x = 0, y = 0.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp((1,)), md.InnerLoop(steps=0)  # It predicts 0.
        >>> part = md.mr_weights(0.1, deviation=1.0)
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> state = md.with_parameters(state, {"model/Dense_0/kernel": np.full((1, 1), 2.0)})
        >>> # The squared error is 0, and the KL divergence of N(2, 1) from N(0, 1) is 2² / 2.
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)
        0.2

    References:
        Yin, Tucker, Zhou, Levine and Finn, "Meta-learning without memorization", ICLR 2020.
    """
    require_number("deviation", deviation, positive=True)
    return MrWeights(weight, encoder_layers, deviation)


def mr_activations(weight: float = 0.1, *, encoder_layers: int = 1) -> Regularizer:
    """Limits what the encoder's output can carry: it is noisy, and pulled toward N(0, 1).

    The encoder is never adapted. A twin of its last layer gives the noise's size, and there is no
    noise at test time.

    Args:
        weight: β, the weight of the KL divergence, which is averaged over query rows and units. Its
            paper has 5 for sinusoids.
        encoder_layers: How many of the model's first linear layers form the encoder.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.zeros((1, 1, 1)), np.zeros((1, 1, 1)))  # One task: x = 0, y = 0.
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> model, inner = md.models.mlp((1,)), md.InnerLoop(steps=0)
        >>> part = md.mr_activations(1.0)
        >>> learner = md.learner(model, md.regression(), inner=inner, regularizers=part)
        >>> state = md.init(learner, key, episodes)
        >>> state = md.with_parameters(state, {"head/kernel": np.zeros((1, 1))})  # It predicts 0.
        >>> # The encoder's output is N(0, σ²) with σ = log(2). Its KL is (σ² - 1) / 2 - log(σ).
        >>> round(md.meta_loss(learner, state, key, episodes).item(), 2)
        0.11

    References:
        Yin, Tucker, Zhou, Levine and Finn, "Meta-learning without memorization", ICLR 2020.
    """
    return MrActivations(weight, encoder_layers)


def _deviations(params: Any) -> dict[str, jax.Array]:
    """Returns the standard deviations of the weight noise, by the kernel's name."""
    return {name: jax.nn.softplus(raw) for layer in params.values() for name, raw in layer.items()}


def _code_deviation(params: Any, layer: Linear) -> jax.Array:
    """Returns the standard deviation of the encoder's output, which the twin layer computes."""
    twin = params[layer.name]
    return jax.nn.softplus(layer.with_kernel(twin["kernel"]) + twin["bias"])
