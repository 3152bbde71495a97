"""IFSL (interventional few-shot learning), which treats pretraining as a confounder."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.errors import require, require_count
from metadeconf.base.head import Head, HeadContext
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import among_classes
from metadeconf.base.parts import Regularizer
from metadeconf.models.frozen_model import Pretrained


@dataclasses.dataclass(frozen=True)
class SlicedHead(Head):
    """Averages several linear heads, each of which reads one slice of the features."""

    slices: int
    class_wise: bool

    def init(self, key: jax.Array, features: jax.ShapeDtypeStruct, outputs: int) -> Any:
        width, dtype = features.shape[-1], jnp.promote_types(features.dtype, jnp.float32)
        require(
            width % self.slices == 0,
            f"ifsl cannot cut {width} features into {self.slices} equal slices; choose a number "
            f"that divides {width}.",
        )
        shape = (self.slices, width // self.slices * (2 if self.class_wise else 1), outputs)
        return {
            "kernel": jax.nn.initializers.lecun_normal(batch_axis=0)(key, shape, dtype),
            "bias": jnp.zeros((self.slices, outputs), dtype),
        }

    def apply(self, weights: Any, features: jax.Array, context: HeadContext) -> jax.Array:
        views = [features]
        if self.class_wise:
            views.append(context.constants["classes"].expected_features(features))
        shape = (len(features), self.slices, features.shape[1] // self.slices)
        sliced = jnp.concatenate([view.reshape(shape) for view in views], axis=-1)
        members = jnp.einsum("rsf,sfn->rsn", sliced, weights["kernel"]) + weights["bias"]
        return context.objective.average(among_classes(members, context.classes))[:, None]


@dataclasses.dataclass(frozen=True)
class Ifsl(Regularizer):
    """The regularizer that `ifsl` builds, which replaces the head with a `SlicedHead`."""

    slices: int
    class_wise: bool

    @property
    def head(self) -> Head:
        return SlicedHead(self.slices, self.class_wise)

    def check(self, learner: Learner) -> None:
        require(
            not self.class_wise or isinstance(learner.model, Pretrained),
            "Class-wise ifsl needs a pretrained classifier; build the learner on the model that "
            "md.pretrain returns, or leave out class_wise.",
        )


def ifsl(slices: int = 8, *, class_wise: bool = False) -> Regularizer:
    """Averages the predictions of heads that each see one stratum of pretrained knowledge.

    Its paper builds on a frozen extractor, such as `pretrain` returns. The feature-wise form also
    works on a model that is meta-learned.

    Its heads get no T-Net map and no Meta-Dropout noise. Jiang et al. give no settings for it, so
    the defaults are ours.

    Args:
        slices: Feature-wise adjustment: this many heads each read a slice of the features. 1 turns
            it off.
        class_wise: Class-wise adjustment: the heads also read the pretraining classes' mean
            features, weighted by the pretrained classifier's probabilities.

    Returns:
        A regularizer, for the `regularizers` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.array([[[2.0, 4.0]]]), np.ones((1, 1, 1)))  # One row, two features.
        >>> learner = md.learner(md.models.mlp(()), md.regression(), regularizers=md.ifsl(2))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> slopes = np.array([1.0, 10.0]).reshape(2, 1, 1)  # Each head reads one feature.
        >>> state = md.with_parameters(state, {"head/kernel": slopes})
        >>> initial = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]), steps=0)
        >>> round(md.predict(learner, initial, rows.x[0]).item(), 2)  # (1 × 2 + 10 × 4) / 2
        21.0

    References:
        Yue, Zhang, Sun and Hua, "Interventional few-shot learning", NeurIPS 2020.
    """
    require_count("slices", slices)
    require(slices > 1 or class_wise, "ifsl with 1 slice does nothing; add slices or class_wise.")
    return Ifsl(slices, class_wise)
