"""Uses a trained state on a new task."""

import functools
from typing import Any

import jax

from metadeconf.contexts import Pass
from metadeconf.episodes import Rows, network_inputs, real_rows
from metadeconf.errors import require_count
from metadeconf.forward import forward
from metadeconf.head import label_scores
from metadeconf.initialization import checked_signature
from metadeconf.inner_loop import adapt_task
from metadeconf.inputs import checked_inputs, checked_key, checked_rows, encode_rows
from metadeconf.settings import Learner
from metadeconf.state import Adapted, State


def adapt(
    learner: Learner,
    state: State,
    support: Rows,
    *,
    key: jax.Array | None = None,
    steps: int | None = None,
) -> Adapted:
    """Adapts to one task's support set; `jax.vmap` it for several.

    Args:
        key: Needed only by methods that are random at test time; a fixed key by default.
        steps: The inner loop's `test_steps` by default. 0 gives the model before adaptation.
    """
    signature = checked_signature(learner, state, State)
    support = checked_rows(learner, support, signature, "support", ("rows",))
    steps = learner.test_steps if steps is None else steps
    require_count("steps", steps, least=0)
    return _adapt(learner, state, support, key_or_default(key), steps)


def predict(
    learner: Learner, adapted: Adapted, x: Any, *, key: jax.Array | None = None, mask: Any = None
) -> jax.Array:
    """Scores inputs `[rows, ...]`: regression values or class logits, `[rows, N]`.

    Args:
        key: As in `adapt`.
        mask: Marks the real rows, so that transductive batch norm leaves padding out.
    """
    signature = checked_signature(learner, adapted, Adapted)
    x, mask = checked_inputs(x, mask, signature, "", ("rows",))
    return _predict(learner, adapted, x, mask, key_or_default(key))


def predict_distribution(
    learner: Learner, adapted: Adapted, x: Any, *, key: jax.Array | None = None, mask: Any = None
) -> jax.Array:
    """Class probabilities, `[rows, ways]`. The arguments are those of `predict`."""
    return learner.objective.distribution(predict(learner, adapted, x, key=key, mask=mask))


def key_or_default(key: jax.Array | None) -> jax.Array:
    return jax.random.key(0) if key is None else checked_key(key)


@functools.partial(jax.jit, static_argnums=(0, 4))
def _adapt(learner: Learner, state: State, support: Rows, key: jax.Array, steps: int) -> Adapted:
    return adapt_task(learner, state, encode_rows(learner, support), key, steps)


@functools.partial(jax.jit, static_argnums=0)
def _predict(
    learner: Learner, adapted: Adapted, x: jax.Array, mask: jax.Array | None, key: jax.Array
) -> jax.Array:
    mask = real_rows(x, mask)
    rows = Rows(network_inputs(x, mask), None, mask)
    return label_scores(forward(learner, adapted, rows, Pass("query", False, key)).grid)
