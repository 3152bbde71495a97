"""Trains an ordinary classifier, whose features are used by `cluster_bins` and IFSL."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metadeconf._engine.assembly import learner
from metadeconf._engine.forward import flattened
from metadeconf._engine.inference import adapt
from metadeconf._engine.initialization import init
from metadeconf._engine.input_checks import checked_key
from metadeconf._engine.outer_loop import meta_loss, meta_step
from metadeconf.base.episodes import Episodes, Rows, network_inputs
from metadeconf.base.errors import require, require_count
from metadeconf.base.learner import InnerLoop
from metadeconf.base.model import Model, plain_taps
from metadeconf.base.objectives import classification
from metadeconf.base.state import State
from metadeconf.base.weight_names import HEAD, MODEL, by_name, overlay
from metadeconf.data.samplers import check_per_example, checked_subset
from metadeconf.models.frozen_model import Classes, Pretrained
from metadeconf.models.modes import norms_of_training
from metadeconf.sources.cache import Arrays, CachePlace, cached_in, digest

# Raise this when the same arguments would give other weights, so that old caches are not read.
_RECIPE = 2
# The classifier's batch size and Adam's initial learning rate are rules of thumb.
_BATCH = 128
_LEARNING_RATE = 1e-2


def pretrain(
    model: Any,
    key: jax.Array,
    x: Any,
    y: Any,
    *,
    fit_on: Any = None,
    steps: int = 1000,
    cache: CachePlace = True,
) -> Model:
    """Trains a model to tell a pool's classes apart, and freezes it.

    Its batch norm statistics are then fixed. A saved state holds these weights; to load it, build
    the learner on a pretrained model of the same shapes.

    Args:
        model: Anything that `learner` takes. For `models.frozen(...)`, only the classifier trains.
        key: A PRNG key.
        x: All examples, `[examples, ...]`, as for `class_sampler`.
        y: Each example's class, `[examples]`.
        fit_on: True for the meta-training examples, `[examples]`; all of them by default.
        steps: Training steps, of 128 examples each.
        cache: A folder for the result, False for none, or True for `$METADECONF_CACHE` or else the
            user's cache folder.

    Returns:
        A frozen `Model`, for `learner` and `ifsl`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> x, y, key = np.repeat(np.eye(2), 3, axis=0), np.repeat([0, 1], 3), jax.random.key(0)
        >>> model = md.pretrain(md.models.mlp((8,)), key, x, y, steps=2, cache=False)
        >>> learner = md.learner(model, md.classification(2), backbone=md.protonet())
        >>> rows = md.Rows(x[None], y[None])
        >>> state = md.init(learner, key, md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(x, y))
        >>> md.predict(learner, adapted, np.array([[0.1, 0.9], [0.9, 0.1]])).argmax(-1).tolist()
        [1, 0]
    """
    require_count("steps", steps)
    check_per_example(x, y=y, fit_on=fit_on)
    # Batches are picked from x in place, since a copy of a large pool may not fit in memory.
    x, chosen = np.asarray(x), np.flatnonzero(checked_subset("fit_on", fit_on, len(x)))
    names, classes = np.unique(np.asarray(y)[chosen], return_inverse=True)
    require(len(names) >= 2, f"There are {len(names)} classes; give at least 2 to tell apart.")
    # With no inner steps, meta-training on one task is ordinary supervised training.
    classifier = learner(
        model,
        classification(len(names)),
        optimizer=optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps)),
        inner=InnerLoop(steps=0),
    )

    def draw(key: jax.Array) -> Rows:
        rows = np.asarray(jax.random.randint(key, (_BATCH,), 0, len(chosen)))
        return Rows(x[chosen[rows]], classes[rows])

    init_key, train_key = jax.random.split(checked_key(key))
    batch = draw(init_key)
    state = init(classifier, init_key, _as_task(batch))

    inputs = network_inputs(jnp.asarray(batch.x))
    norms = norms_of_training(
        classifier.model, state.params["weights"][MODEL], state.constants, inputs
    )

    def learned(state: State) -> dict[str, Any]:
        weights = state.params["weights"]
        kernel, bias = weights[HEAD]["kernel"], weights[HEAD]["bias"][0]
        return {
            "model": (weights[MODEL], state.constants),
            # One training batch fixes batch norm, so a row's features depend on that row alone.
            "moments": adapt(classifier, state, batch).moments,
            "classes": Classes(kernel, bias, means=jnp.zeros_like(kernel.T)),
        }

    def compute() -> Arrays:
        from tqdm import tqdm  # The core runs with JAX's own packages alone.

        trained = state
        for step in tqdm(
            range(steps), desc="Training a classifier", leave=False, delay=5, disable=None
        ):
            draw_key, step_key = jax.random.split(jax.random.fold_in(train_key, step))
            trained, _ = meta_step(classifier, trained, step_key, _as_task(draw(draw_key)))
        result = learned(trained)
        features = features_of(Pretrained(classifier.model, result, norms), x, chosen)
        sums = jax.ops.segment_sum(features, classes, len(names))
        result["classes"] = result["classes"]._replace(means=sums / np.bincount(classes)[:, None])
        return jax.device_get(by_name(result))

    # The first loss distinguishes models with equal weights but, say, different activations.
    first_loss = meta_loss(classifier, state, init_key, _as_task(batch))
    name = digest(_RECIPE, x, chosen, classes, steps, first_loss, jax.random.key_data(key))
    arrays = cached_in(cache, f"classifier-{name}", compute)
    return Pretrained(classifier.model, overlay(jax.eval_shape(learned, state), arrays), norms)


def features_of(extractor: Any, x: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Returns the features that a model from `pretrain` gives the examples `x[chosen]`."""

    @jax.jit
    def run(constants: Any, rows: jax.Array) -> jax.Array:
        inputs = network_inputs(rows)
        return flattened(extractor.apply({}, constants, inputs, plain_taps(len(rows))), len(rows))

    batches = np.split(chosen, range(_BATCH, len(chosen), _BATCH))
    features = np.concatenate([run(extractor.learned, x[rows]) for rows in batches])
    require(
        np.isfinite(features).all(),
        "The classifier's features are not finite; check x for NaN and scale it to about ±1.",
    )
    return features


def _as_task(batch: Rows) -> Episodes:
    """Wraps a minibatch as one task, in which it is both the support and the query set."""
    task = jax.tree.map(lambda leaf: leaf[None], batch)
    return Episodes(task, task)
