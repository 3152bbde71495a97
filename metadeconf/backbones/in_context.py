"""An in-context learner, whose queries attend to the support rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from metadeconf.base.closed_form import ClosedForm
from metadeconf.base.contexts import Layout
from metadeconf.base.episodes import Rows, label_weights
from metadeconf.base.errors import require, require_count
from metadeconf.base.head import Head, HeadContext
from metadeconf.base.model import FEATURES
from metadeconf.base.parts import Backbone
from metadeconf.base.weight_names import HEAD, Named


class _Block(nn.Module):
    """A transformer block: attention to the support rows, then a gated dense network."""

    width: int
    heads: int

    @nn.compact
    def __call__(self, tokens: jax.Array, weights: jax.Array) -> jax.Array:
        """Updates all tokens. The first `len(weights)` are the support rows, with those weights."""
        qkv = nn.DenseGeneral((3, self.heads, self.width // self.heads))(nn.LayerNorm()(tokens))
        queries, keys, values = qkv[:, 0], qkv[: len(weights), 1], qkv[: len(weights), 2]
        logits = jnp.einsum("qhd,khd->hqk", queries, keys) / queries.shape[-1] ** 0.5
        # An extra logit of 0 lets a token attend to nothing, which an empty support set needs.
        logits = jnp.pad(logits + jnp.log(weights), ((0, 0), (0, 0), (0, 1)))
        attended = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(logits)[..., :-1], values)
        tokens += nn.DenseGeneral(self.width, (-2, -1))(attended)
        gates, inputs = jnp.split(nn.Dense(4 * self.width)(nn.LayerNorm()(tokens)), 2, axis=-1)
        return tokens + nn.Dense(self.width)(nn.silu(gates) * inputs)


class _Transformer(nn.Module):
    """Predicts the query rows' labels from their features and the labelled support rows."""

    width: int
    layers: int
    heads: int

    @nn.compact
    def __call__(
        self, support: jax.Array, y: jax.Array, weights: jax.Array, query: jax.Array
    ) -> jax.Array:
        # A column of ones distinguishes a label of 0 from a query row's missing label.
        marked = jnp.pad(y, ((0, 0), (0, 1)), constant_values=1)
        labels = jnp.pad(marked, ((0, len(query)), (0, 0)))
        embedded = nn.Dense(self.width)(jnp.concatenate([support, query]))
        # The product lets one step of attention sum up labels times features, as a gradient does.
        scale, shift = jnp.split(nn.Dense(2 * self.width, use_bias=False)(labels), 2, axis=-1)
        tokens = embedded * (1 + scale) + shift
        for _ in range(self.layers):
            tokens = _Block(self.width, self.heads)(tokens, weights)
        return nn.Dense(y.shape[-1], kernel_init=nn.initializers.normal(0.01))(
            tokens[len(support) :]
        )


@dataclasses.dataclass(frozen=True)
class InContextHead(Head):
    """A head that runs the transformer. Its weights hold the parameters and the support set."""

    transformer: _Transformer

    precision = None

    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        params, *support = weights
        scores: Any = self.transformer.apply({"params": params}, *support, features)
        return scores[:, None]


@dataclasses.dataclass(frozen=True)
class InContext(ClosedForm):
    """The backbone that `in_context` builds: adapting only stores the support set for the head."""

    transformer: _Transformer

    works_by = "reads the support set in one pass"
    fits_targets = True

    @property
    def head(self) -> Head:
        return InContextHead(self.transformer)

    def init(self, key: jax.Array, layout: Layout) -> Any:
        features = jnp.zeros((1, layout.sites[FEATURES][-1]), layout.dtype)
        y = jnp.zeros((1, layout.task.query.y.shape[-1]), layout.dtype)
        return self.transformer.init(key, features, y, jnp.ones(1), features)["params"]

    def solve(self, params: Any, features: jax.Array, support: Rows) -> Named:
        return {HEAD: (params, features, support.y, label_weights(support).astype(features.dtype))}


def in_context(width: int = 32, layers: int = 3, heads: int = 4) -> Backbone:
    """Adapts by attention: a small transformer reads the support rows' features and labels.

    The order of the rows does not matter, and no query row sees another. With `models.mlp(())` as
    the model, it reads the inputs themselves. Trained on few tasks, it memorises them.

    Args:
        width: The size of a token, which `heads` must divide.
        layers: How many blocks of attention and a gated dense network it has.
        heads: The attention heads in each block.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> x, y = np.array([[-1.0], [1.0]]), np.array([[0.0], [5.0]])
        >>> rows, backbone = md.Rows(x[None], y[None]), md.in_context(width=8, layers=1, heads=1)
        >>> learner = md.learner(md.models.mlp(()), md.regression(), backbone=backbone)
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> def predictions(*support):
        ...     return md.predict(learner, md.adapt(learner, state, md.Rows(*support)), x)
        >>> np.allclose(predictions(x, y), predictions(x, -y), atol=1e-4)  # It reads the labels.
        False
        >>> np.allclose(predictions(x, y), predictions(x[::-1], y[::-1]), atol=1e-4)  # Any order.
        True

    References:
        Garg, Tsipras, Liang and Valiant, "What can transformers learn in-context?", NeurIPS 2022.
        Queries attend to the support rows alone, as in Müller et al., "Transformers can do Bayesian
        inference", ICLR 2022.
    """
    for name, count in (("width", width), ("layers", layers), ("heads", heads)):
        require_count(name, count)
    require(width % heads == 0, f"{heads} heads do not divide a width of {width}.")
    return InContext(_Transformer(width, layers, heads))
