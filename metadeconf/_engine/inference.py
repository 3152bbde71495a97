"""Uses a trained state on a new task."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf._engine.encoding import encode_rows
from metadeconf._engine.forward import forward
from metadeconf._engine.inner_loop import adapt_task
from metadeconf._engine.input_checks import checked_key
from metadeconf._engine.meshes import on_mesh
from metadeconf._engine.speed.compiling import Effort, program
from metadeconf._engine.state_checks import checked_signature, rows_for_signature
from metadeconf.base.contexts import Output, Pass
from metadeconf.base.episodes import Rows
from metadeconf.base.errors import InputError, require_count, require_share
from metadeconf.base.learner import Learner
from metadeconf.base.state import Adapted, State


def adapt(
    learner: Learner,
    state: State,
    support: Rows,
    *,
    key: jax.Array | None = None,
    steps: int | None = None,
) -> Adapted:
    """Adapts to one task's support set. For several tasks, use `jax.vmap`.

    Args:
        learner: The learner, as `md.learner` built it.
        state: Its state, from `init`, `meta_step` or `train`.
        support: One task's `Rows`, without an axis of tasks.
        key: A PRNG key, for methods that are random at test time; a fixed one by default.
        steps: The number of inner steps; the inner loop's `test_steps` by default. 0 gives the
            model before adaptation.

    Returns:
        An `Adapted` model, for `predict`, `predict_distribution` and `weights`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> isinstance(adapted, md.Adapted)
        True
    """
    signature = checked_signature(learner, state, State)
    support = rows_for_signature(learner, support, signature, "support", ("rows",))
    steps = learner.test_steps if steps is None else steps
    require_count("steps", steps, least=0)
    adapted = _adapt(learner, state, support, _checked_if_given(key), steps)
    return adapted.replace(params=state.params, constants=state.constants)


def predict(
    learner: Learner, adapted: Adapted, x: Any, *, key: jax.Array | None = None, mask: Any = None
) -> jax.Array:
    """Scores new inputs with an adapted model.

    Args:
        learner: The learner, as `md.learner` built it.
        adapted: What `adapt` returned.
        x: The inputs, `[rows, ...]`.
        key: As in `adapt`.
        mask: Marks the real rows, so that transductive batch norm leaves padding out.

    Returns:
        Regression values or class logits, `[rows, N]`. Any axes of tokens or pixels follow the
        rows. With `head=False`, it is what the model returns.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> md.predict(learner, adapted, rows.x[1]).shape
        (5, 1)
    """
    return _predict(learner, adapted, *_checked(learner, adapted, x, mask, key))


def predict_distribution(
    learner: Learner,
    adapted: Adapted,
    x: Any,
    *,
    key: jax.Array | None = None,
    mask: Any = None,
    level: float = 0.95,
) -> jax.Array:
    """Gives class probabilities, or predictive intervals for numbers.

    Intervals need the backbone `task_prior`, `mixture` or `gaussian_process`, or a `Head` of your
    own that has a `predictive`.

    Args:
        learner, adapted, x, key, mask: As in `predict`.
        level: The chance, under the model, that a label lies in its central interval. Check it on
            held-out tasks.

    Returns:
        Probabilities `[rows, ways]`, or the ends of central intervals `[rows, targets, 2]`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5), int))
        >>> learner = md.learner(md.models.mlp(()), md.classification(3))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> md.predict_distribution(learner, adapted, rows.x[1]).shape
        (5, 3)
    """
    if learner.objective.ways:
        return jax.nn.softmax(predict(learner, adapted, x, key=key, mask=mask))
    require_share("level", level)
    return _intervals(learner, adapted, *_checked(learner, adapted, x, mask, key), float(level))


def predictive_variance(learner: Learner, adapted: Adapted, x: Any) -> jax.Array:
    """Returns the variance `[rows, targets]` of the labels, for a head that has `Gaussians`."""
    predictive = _output(learner, adapted, *_checked(learner, adapted, x, None, None)).predictive
    assert predictive is not None
    spread = jnp.square(predictive.means - predictive.mean()[:, None])
    return jnp.exp(predictive.log_weights) @ (spread + predictive.variances[..., None])


def key_or_default(key: jax.Array | None) -> jax.Array:
    return jax.random.key(0) if key is None else checked_key(key)


def _checked_if_given(key: jax.Array | None) -> jax.Array | None:
    """The default key is made inside the program, since making it outside takes as long as that."""
    return None if key is None else checked_key(key)


@program(Effort.BRIEF, static_argnums=(0, 4))
def _adapt(learner: Learner, state: State, support: Rows, key: Any, steps: int) -> Adapted:
    def adapted(state: State, support: Rows, key: jax.Array) -> Adapted:
        support = encode_rows(learner.objective, support, learner.head.groups)
        # A program would copy all that it returns, and a frozen base may be most of the memory.
        return adapt_task(learner, state, support, key, steps).replace(params=None, constants=None)

    return on_mesh(learner, adapted, state, support, key_or_default(key))


def _checked(
    learner: Learner, adapted: Adapted, x: Any, mask: Any, key: jax.Array | None
) -> tuple[Rows, jax.Array | None]:
    signature = checked_signature(learner, adapted, Adapted)
    return rows_for_signature(
        learner, Rows(x, None, mask), signature, "", ("rows",)
    ), _checked_if_given(key)


def _output(learner: Learner, adapted: Adapted, rows: Rows, key: jax.Array | None) -> Output:
    context = Pass("query", False, key_or_default(key))
    return forward(learner, adapted, encode_rows(learner.objective, rows), context)


@program(Effort.BRIEF, static_argnums=0)
def _predict(learner: Learner, adapted: Adapted, rows: Rows, key: jax.Array) -> jax.Array:
    return on_mesh(learner, lambda *given: _output(learner, *given).scores, adapted, rows, key)


@program(Effort.BRIEF, static_argnums=(0, 4))
def _intervals(
    learner: Learner, adapted: Adapted, rows: Rows, key: jax.Array, level: float
) -> jax.Array:
    return on_mesh(learner, functools.partial(_ends, learner, level), adapted, rows, key)


def _ends(
    learner: Learner, level: float, adapted: Adapted, rows: Rows, key: jax.Array
) -> jax.Array:
    _, _, predictive, scores = _output(learner, adapted, rows, key)
    if predictive is None:
        raise InputError(
            f"{learner.backbone.name} gives point predictions only; use predict, or for intervals "
            "a backbone such as task_prior, mixture or gaussian_process."
        )
    ends = [predictive.quantile((1 + side * level) / 2) for side in (-1, 1)]
    return jnp.stack(ends, axis=-1).reshape(*scores.shape, 2)
