"""Bin labels for classification: clusters of a classifier's features (Appendix C of the paper)."""

import functools
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metadeconf.assembly import learner
from metadeconf.data.cache import cached, digest
from metadeconf.data.samplers import as_float, check_per_example
from metadeconf.episodes import Episodes, Rows
from metadeconf.errors import require, require_count
from metadeconf.files import cache_folder
from metadeconf.forward import forward
from metadeconf.inference import adapt
from metadeconf.initialization import init
from metadeconf.objectives import classification
from metadeconf.outer_loop import meta_step
from metadeconf.parts import Pass
from metadeconf.settings import InnerLoop, Learner
from metadeconf.state import Adapted, State

# Raise this when the same arguments would give other bins, so that old caches are not read.
_RECIPE = 1
_BATCH = 128
_LEARNING_RATE = 1e-2


def cluster_bins(
    model: Any,
    key: jax.Array,
    x: Any,
    y: Any,
    count: int,
    *,
    fit_on: Any = None,
    steps: int = 1000,
    cache: bool | str | os.PathLike[str] = True,
) -> np.ndarray:
    """Trains a plain classifier from scratch, and clusters its features by k-means.

    Args:
        model: The classifier's network; anything that `learner` takes.
        x: All examples, `[examples, ...]`, as for `class_sampler`.
        y: Each example's class, `[examples]`.
        count: The number of bins.
        fit_on: True for the meta-training examples, `[examples]`; all of them by default. The
            others shape neither classifier nor clusters, and take the nearest cluster.
        steps: The classifier's training steps, of 128 examples each.
        cache: A folder for the result, True for the user's cache folder, or False for none.

    Returns:
        Each example's bin, `[examples]`.
    """
    require_count("The number of bins", count, least=2)
    require_count("steps", steps)
    check_per_example(x, y=y, fit_on=fit_on)
    x = np.asarray(x)
    fit_on = np.ones(len(x), bool) if fit_on is None else np.asarray(fit_on)
    require(fit_on.dtype == bool, "fit_on must be True or False for each example, not indices.")
    names, classes = np.unique(np.asarray(y)[fit_on], return_inverse=True)
    require(
        len(names) >= 2 and len(classes) >= count,
        f"{len(classes)} examples of {len(names)} classes are too few; give at least 2 classes "
        f"and {count} examples.",
    )
    # With no inner steps, meta-training on one task is ordinary supervised training.
    classifier = learner(
        model,
        classification(len(names)),
        optimizer=optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps)),
        inner=InnerLoop(steps=0),
    )
    pool = Rows(jnp.asarray(x[fit_on]), jnp.asarray(classes))
    init_key, train_key, cluster_key = jax.random.split(key, 3)
    example = _as_task(_draw(pool, init_key))
    state = init(classifier, init_key, example)

    def compute() -> dict[str, np.ndarray]:
        trained = state
        for step in range(steps):
            trained = _train_step(classifier, trained, pool, jax.random.fold_in(train_key, step))
        # One training batch fixes batch norm, so a row's features depend on that row alone.
        extractor = adapt(classifier, trained, _draw(pool, init_key))
        batches = np.split(x, range(_BATCH, len(x), _BATCH))
        features = np.concatenate([_features(classifier, extractor, rows) for rows in batches])
        return {"bins": _nearest_cluster(features, fit_on, count, cluster_key)}

    if cache is False:
        return compute()["bins"]
    # The first step's figures tell apart models whose weights are alike, such as two activations.
    first_step = np.array(meta_step(classifier, state, init_key, example)[1])
    name = digest(_RECIPE, x, classes, fit_on, count, steps, first_step, jax.random.key_data(key))
    folder = cache_folder() if cache is True else Path(cache)
    return cached(folder / f"bins-{name}.npz", compute)["bins"]


def _draw(pool: Rows, key: jax.Array) -> Rows:
    rows = jax.random.randint(key, (_BATCH,), 0, len(pool.x))
    return Rows(as_float(pool.x[rows]), pool.y[rows])


def _as_task(batch: Rows) -> Episodes:
    task = jax.tree.map(lambda leaf: leaf[None], batch)
    return Episodes(task, task)


@functools.partial(jax.jit, static_argnums=0)
def _train_step(classifier: Learner, state: State, pool: Rows, key: jax.Array) -> State:
    draw_key, step_key = jax.random.split(key)
    return meta_step(classifier, state, step_key, _as_task(_draw(pool, draw_key)))[0]


@functools.partial(jax.jit, static_argnums=0)
def _features(classifier: Learner, extractor: Adapted, x: jax.Array) -> jax.Array:
    context = Pass("query", False, jax.random.key(0))
    return forward(classifier, extractor, as_float(x), jnp.ones(len(x), bool), context).features


def _nearest_cluster(
    features: np.ndarray, fit_on: np.ndarray, count: int, key: jax.Array
) -> np.ndarray:
    from scipy.cluster import vq  # Slow to import, and seldom needed.

    require(
        np.isfinite(features).all(),
        "The classifier's features are not finite; check x for NaN and scale it to about ±1.",
    )
    generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    centroids, _ = vq.kmeans(features[fit_on], count, rng=generator)
    require(
        len(centroids) == count,
        f"The examples form only {len(centroids)} distinct clusters; ask for fewer bins.",
    )
    return vq.vq(features, centroids)[0].astype(np.int32)
