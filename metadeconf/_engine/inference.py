"""Adapts a trained state to a new task's support set, and predicts its query rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf._engine.encoding import encode_rows
from metadeconf._engine.forward import forward
from metadeconf._engine.inner_loop import adapt_task
from metadeconf._engine.input_checks import checked_key
from metadeconf._engine.meshes import on_mesh
from metadeconf._engine.speed.compiling import CompileEffort, program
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
        >>> x = np.array([[-1.0], [1.0]])
        >>> rows = md.Rows(x[None], x[None])
        >>> learner = md.learner(md.models.mlp(()), md.regression(), inner=md.InnerLoop(1, 0.5))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(x, 2 * x + 1))  # One step fits this line.
        >>> md.predict(learner, adapted, x).round(2).tolist()
        [[-1.0], [3.0]]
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
        >>> x = np.array([[-1.0], [1.0]])
        >>> rows = md.Rows(x[None], x[None])
        >>> learner = md.learner(md.models.mlp(()), md.regression(), inner=md.InnerLoop(1, 0.5))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(x, 2 * x + 1))  # One step fits this line.
        >>> md.predict(learner, adapted, np.array([[0.0], [2.0]])).round(2).tolist()
        [[1.0], [5.0]]
    """
    return _predict(learner, adapted, *_checked_query(learner, adapted, x, mask, key))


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
        >>> rows = md.Rows(np.zeros((4, 5, 3)), np.ones((4, 5), int))  # Every label is class 1.
        >>> learner = md.learner(md.models.mlp(()), md.classification(2), inner=md.InnerLoop(1, 1))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> md.predict_distribution(learner, adapted, rows.x[1])[0].tolist()  # doctest: +NUMBER
        [0.269, 0.731]
    """
    if learner.objective.ways:
        return jax.nn.softmax(predict(learner, adapted, x, key=key, mask=mask))
    require_share("level", level)
    return _intervals(
        learner, adapted, *_checked_query(learner, adapted, x, mask, key), float(level)
    )


def predictive_variance(learner: Learner, adapted: Adapted, x: Any) -> jax.Array:
    """Returns the variance `[rows, targets]` of the labels, for a head that has `Gaussians`."""
    predictive = _query_output(
        learner, adapted, *_checked_query(learner, adapted, x, None, None)
    ).predictive
    assert predictive is not None
    between_components = jnp.square(predictive.means - predictive.mean()[:, None])
    return jnp.exp(predictive.log_weights) @ (between_components + predictive.variances[..., None])


def key_or_default(key: jax.Array | None) -> jax.Array:
    """Returns the checked `key`, or a fixed one if it is None."""
    return jax.random.key(0) if key is None else checked_key(key)


def _checked_if_given(key: jax.Array | None) -> jax.Array | None:
    """Checks `key`, but leaves None for the compiled program to replace with the default key.

    Making that key outside the program would take as long as running the program.
    """
    return None if key is None else checked_key(key)


@program(CompileEffort.BRIEF, static_argnums=(0, 4))
def _adapt(learner: Learner, state: State, support: Rows, key: Any, steps: int) -> Adapted:
    """The compiled part of `adapt`. It leaves `params` and `constants` for `adapt` to add."""

    def adapted(state: State, support: Rows, key: jax.Array) -> Adapted:
        support = encode_rows(learner.objective, support, learner.head.groups)
        # A compiled program copies what it returns, and a frozen base may be most of the memory.
        return adapt_task(learner, state, support, key, steps).replace(params=None, constants=None)

    return on_mesh(learner, adapted, state, support, key_or_default(key))


def _checked_query(
    learner: Learner, adapted: Adapted, x: Any, mask: Any, key: jax.Array | None
) -> tuple[Rows, jax.Array | None]:
    """Checks the arguments of a prediction, and returns the query `Rows` and the key."""
    signature = checked_signature(learner, adapted, Adapted)
    return (
        rows_for_signature(learner, Rows(x, None, mask), signature, "", ("rows",)),
        _checked_if_given(key),
    )


def _query_output(learner: Learner, adapted: Adapted, rows: Rows, key: jax.Array | None) -> Output:
    """Runs the adapted network on the query rows, in a test-time pass."""
    context = Pass("query", False, key_or_default(key))
    return forward(learner, adapted, encode_rows(learner.objective, rows), context)


@program(CompileEffort.BRIEF, static_argnums=0)
def _predict(learner: Learner, adapted: Adapted, rows: Rows, key: jax.Array) -> jax.Array:
    """The compiled part of `predict`."""
    return on_mesh(
        learner, lambda *arguments: _query_output(learner, *arguments).scores, adapted, rows, key
    )


@program(CompileEffort.BRIEF, static_argnums=(0, 4))
def _intervals(
    learner: Learner, adapted: Adapted, rows: Rows, key: jax.Array, level: float
) -> jax.Array:
    """The compiled part of `predict_distribution` for regression."""
    return on_mesh(learner, functools.partial(_interval_ends, learner, level), adapted, rows, key)


def _interval_ends(
    learner: Learner, level: float, adapted: Adapted, rows: Rows, key: jax.Array
) -> jax.Array:
    """Returns the ends `[rows, targets, 2]` of the central predictive intervals at this `level`."""
    _, _, predictive, scores = _query_output(learner, adapted, rows, key)
    if predictive is None:
        raise InputError(
            f"{learner.backbone.name} gives point predictions only; use predict, or for intervals "
            "a backbone such as task_prior, mixture or gaussian_process."
        )
    ends = [predictive.quantile((1 + side * level) / 2) for side in (-1, 1)]
    return jnp.stack(ends, axis=-1).reshape(*scores.shape, 2)
