"""Gives a model's weights back in its own form, for use without this library."""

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
from metadeconf.base.weight_names import HEAD, MODEL


def weights(learner: Learner, source: Adapted | State, part: Any = MODEL) -> Any:
    """Returns the weights of an adapted model, for use without this library.

    LoRA is merged in. Where batch norm takes the support set's statistics, those become its running
    averages.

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
    run = Run(learner, source, rows, Pass("query", False, jax.random.key(0)))
    jax.eval_shape(
        lambda: (
            run.features(None).values
            if run.weights[HEAD] is None
            else run.head(run.features(None).values).scores
        )
    )
    require(
        not run.acting,
        f"{' and '.join(run.acting)} acts inside the network at test time, which weights alone "
        "cannot hold; export a function that calls md.predict with jax.export.",
    )
    if part == HEAD:
        require(
            run.weights[HEAD] is not None,
            "There is no head here; adapt first, or ask for the model.",
        )
        return learner.head.as_linear(run.weights[HEAD])
    names = run.norm_names if source.moments else []
    require(
        len(set(names)) == len(names),
        "A batch norm layer is called twice, and can store only one set of statistics; export a "
        "function that calls md.predict with jax.export.",
    )
    statistics = dict(zip(names, source.moments or (), strict=True))
    return learner.model.export(run.weights[MODEL], source.constants, statistics)
