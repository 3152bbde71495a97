"""Exports a model's weights in its framework's format, for use without this library."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf._engine.forward import Run
from metadeconf._engine.inner_loop import unadapted
from metadeconf._engine.meshes import mesh_of, on_mesh
from metadeconf._engine.speed.compiling import CompileEffort, program
from metadeconf._engine.state_checks import checked_signature
from metadeconf.base.contexts import Pass
from metadeconf.base.episodes import Moments, Rows
from metadeconf.base.errors import require, require_choice
from metadeconf.base.learner import Learner
from metadeconf.base.state import Adapted, State
from metadeconf.base.weight_names import HEAD, MODEL

# The name and the feature shape of each batch norm call in a pass.
Norms = list[tuple[str, tuple[int, ...]]]


def weights(learner: Learner, source: Adapted | State, part: Any = MODEL) -> Any:
    """Returns the weights of an adapted model, for use without this library.

    LoRA is merged in. Where batch norm has taken the support set's statistics, those become its
    running averages. A state, or a transductive learner's adapted model, has the averages that
    training kept. They are NaN where it kept none: inside the model's own `remat`, `scan` or
    `vmap`, and in a state from before release 0.3 that has taken no step since. The weights hold
    neither the scaling of uint8 images nor `Rows.classes`.

    Args:
        learner: The learner, as `md.learner` built it.
        source: What `adapt` returned, or a `State` for the initial weights. Those leave out
            whatever a method such as `cavia` or `t_net` adds inside the network.
        part: "model", or "head" for the library's linear output layer, as `kernel` and `bias`.
            Or give one of the learner's `parts`, for its own meta-learned parameters.

    Returns:
        For Linen, the variables for `module.apply`. For NNX, a state for `nnx.update`. For a pair,
        what its `apply` takes.

    Raises:
        InputError: The model has adapted, and a method acts inside it, as `cavia` does.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> x = np.array([[-1.0], [1.0]])
        >>> rows = md.Rows(x[None], x[None])
        >>> learner = md.learner(md.models.mlp(()), md.regression(), inner=md.InnerLoop(1, 0.5))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(x, 2 * x + 1))  # One step fits this line.
        >>> head = md.weights(learner, adapted, "head")
        >>> round(head["kernel"].item(), 2), round(head["bias"].item(), 2)
        (2.0, 1.0)
    """
    checked_signature(learner, source, State if isinstance(source, State) else Adapted)
    if part in learner.parts:
        return source.params["parts"][learner.parts.index(part)]
    require_choice("part", part, (MODEL, HEAD))
    if mesh_of(learner, source) is None:
        return _exported(learner, part, source)
    return _exported_on_mesh(learner, part, source)


@program(CompileEffort.BRIEF, static_argnums=(0, 1))
def _exported_on_mesh(learner: Learner, part: str, source: Adapted | State) -> Any:
    """Runs `_exported` as a compiled program on the caller's mesh."""
    return on_mesh(learner, functools.partial(_exported, learner, part), source)


def _exported(learner: Learner, part: str, source: Adapted | State) -> Any:
    """Returns the weights of the model or the head, as a test-time pass would use them."""
    adapted = unadapted(learner, source) if isinstance(source, State) else source
    rows = Rows(adapted.signature.inputs.zeros(1), None, jnp.ones(1, bool))
    context, traced = Pass("query", False, jax.random.key(0)), []

    def one_pass() -> Any:
        traced.append(run := Run(learner, adapted, rows, context))
        features = run.features(None).values
        return features if run.weights[HEAD] is None else run.head(features).scores

    # An abstract pass finds the batch norm layers, and the parts that act inside the network.
    jax.eval_shape(one_pass)
    (run,), used = traced, Run(learner, adapted, rows, context).weights
    require(
        isinstance(source, State) or not run.acting,
        f"{' and '.join(run.acting)} acts inside the network at test time, which weights alone "
        "cannot hold; export a function that calls md.predict with jax.export.",
    )
    if part == HEAD:
        require(
            used[HEAD] is not None,
            "There is no head here; adapt first, or ask for the model.",
        )
        return learner.head.as_linear(used[HEAD])
    statistics = (
        _support_statistics(adapted, run.norms)
        if adapted.moments
        else _running_statistics(adapted, run.norms)
    )
    return learner.model.export(used[MODEL], adapted.constants, statistics)


def _support_statistics(adapted: Adapted, norms: Norms) -> dict[str, Moments]:
    """Returns the statistics that batch norm took from the support set, by layer."""
    require(
        len(dict(norms)) == len(norms),
        "A batch norm layer is called twice, and can store only one set of statistics; export a "
        "function that calls md.predict with jax.export.",
    )
    pairs = zip(norms, adapted.moments or (), strict=True)
    return {name: (mean.reshape(shape), var.reshape(shape)) for (name, shape), (mean, var) in pairs}


def _running_statistics(adapted: Adapted, norms: Norms) -> dict[str, Moments]:
    """Returns batch norm's running averages by layer, with NaN where training kept none."""
    averages = adapted.averages or {}
    return {
        name: averages[name].for_export(adapted.step)
        if name in averages
        else (jnp.full(shape, jnp.nan),) * 2
        for name, shape in norms
    }
