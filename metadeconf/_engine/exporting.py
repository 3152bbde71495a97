"""Gives a model's weights back in its own form, for use without this library."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf._engine.forward import Run
from metadeconf._engine.inner_update import adaptable_weights
from metadeconf._engine.state_checks import checked_signature
from metadeconf.base.contexts import Pass
from metadeconf.base.episodes import Rows
from metadeconf.base.errors import require, require_choice
from metadeconf.base.learner import Learner
from metadeconf.base.state import Adapted, State
from metadeconf.base.weight_names import HEAD, MODEL, by_name, overlay


def weights(learner: Learner, source: Adapted | State, part: Any = MODEL) -> Any:
    """Returns the weights of an adapted model, for use without this library.

    LoRA is merged in. Where batch norm takes the support set's statistics, those become its running
    averages. If the learner is transductive, run the model on batch statistics, as in training. The
    weights hold neither the scaling of uint8 images nor `Rows.classes`.

    Args:
        learner: The learner, as `md.learner` built it.
        source: What `adapt` returned, or a `State` for the initial weights.
        part: "model", or "head" for the library's linear output layer, as `kernel` and `bias`.
            Or give one of the learner's `parts`, for its own meta-learned parameters.

    Returns:
        For Linen, the variables for `module.apply`. For NNX, a state for `nnx.update`. For a pair,
        what its `apply` takes.

    Raises:
        InputError: A method acts inside the network at test time, as `cavia` does.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> md.weights(learner, adapted, "head")["kernel"].shape
        (3, 1)
    """
    signature = checked_signature(learner, source, State if isinstance(source, State) else Adapted)
    if part in learner.parts:
        return source.params["parts"][learner.parts.index(part)]
    require_choice("part", part, (MODEL, HEAD))
    if isinstance(source, State):
        part_params = source.params["parts"][0]
        start = learner.backbone.start(part_params, adaptable_weights(learner, source.params))
        source = Adapted(source.params, source.constants, start, signature)
    rows = Rows(signature.inputs.zeros(1), None, jnp.ones(1, bool))
    context, traced = Pass("query", False, jax.random.key(0)), []

    def one_pass() -> Any:
        traced.append(run := Run(learner, source, rows, context))
        features = run.features(None).values
        return features if run.weights[HEAD] is None else run.head(features).scores

    jax.eval_shape(one_pass)
    (run,), used = traced, Run(learner, source, rows, context).weights
    require(
        not run.acting,
        f"{' and '.join(run.acting)} acts inside the network at test time, which weights alone "
        "cannot hold; export a function that calls md.predict with jax.export.",
    )
    if part == HEAD:
        require(
            used[HEAD] is not None,
            "There is no head here; adapt first, or ask for the model.",
        )
        return learner.head.as_linear(used[HEAD])
    export = functools.partial(learner.model.export, used[MODEL], source.constants)
    if not source.moments:  # A layer that has no running averages gets Flax's first ones.
        first = {name: (jnp.zeros(shape), jnp.ones(shape)) for name, shape in run.norms}
        return overlay(export(first), by_name(export({})))
    require(
        len(dict(run.norms)) == len(run.norms),
        "A batch norm layer is called twice, and can store only one set of statistics; export a "
        "function that calls md.predict with jax.export.",
    )
    pairs = zip(run.norms, source.moments, strict=True)
    return export(
        {name: (mean.reshape(shape), var.reshape(shape)) for (name, shape), (mean, var) in pairs}
    )
