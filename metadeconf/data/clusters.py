"""Bin labels for classification: clusters of a classifier's features (Appendix C of the paper)."""

from typing import Any

import jax
import numpy as np

from metadeconf.base.errors import require, require_count
from metadeconf.data.pretraining import features_of, pretrain
from metadeconf.data.samplers import check_per_example, checked_subset
from metadeconf.sources.cache import Arrays, CachePlace, cached_in, digest

# Raise this when the same classifier would give other bins, so that old caches are not read.
_RECIPE = 1


def cluster_bins(
    model: Any,
    key: jax.Array,
    x: Any,
    y: Any,
    count: int,
    *,
    fit_on: Any = None,
    steps: int = 1000,
    cache: CachePlace = True,
) -> np.ndarray:
    """Makes bin labels for a pool of classes.

    It trains a plain classifier from scratch, and clusters its features by k-means.

    Args:
        model: The classifier's network; anything that `learner` takes.
        key: A PRNG key.
        x: All examples, `[examples, ...]`, as for `class_sampler`.
        y: Each example's class, `[examples]`.
        count: The number of bins.
        fit_on: True for the meta-training examples, `[examples]`; all of them by default. The
            others shape neither classifier nor clusters, and take the nearest cluster.
        steps: The classifier's training steps, of 128 examples each.
        cache: As in `pretrain`.

    Returns:
        Each example's bin, `[examples]`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> x, y = np.arange(12.0).reshape(6, 2), np.repeat(["ant", "bee"], 3)
        >>> model, key = md.models.mlp((4,)), jax.random.key(0)
        >>> md.data.cluster_bins(model, key, x, y, 2, steps=2, cache=False).shape
        (6,)

    References:
        Jiang et al., "The Role of Deconfounding in Meta-learning", ICML 2022, Appendix C.
    """
    require_count("The number of bins", count, least=2)
    check_per_example(x, y=y, fit_on=fit_on)
    x = np.asarray(x)
    fit_on = checked_subset("fit_on", fit_on, len(x))
    require(
        fit_on.sum() >= count,
        f"{fit_on.sum()} examples are too few for {count} bins; give more, or ask for fewer bins.",
    )
    extractor: Any = pretrain(model, key, x, y, fit_on=fit_on, steps=steps, cache=cache)

    def compute() -> Arrays:
        cluster_key = jax.random.fold_in(key, 2)
        features = features_of(extractor, x, np.arange(len(x)))
        return {"bins": _nearest_cluster(features, fit_on, count, cluster_key)}

    name = digest(_RECIPE, x, fit_on, count, *jax.tree.leaves(extractor.learned))
    return cached_in(cache, f"bins-{name}", compute)["bins"]


def _nearest_cluster(
    features: np.ndarray, fit_on: np.ndarray, count: int, key: jax.Array
) -> np.ndarray:
    """Fits k-means to the rows in `fit_on`, and returns every row's nearest cluster."""
    from scipy.cluster import vq  # Slow to import, and seldom needed.

    generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    centroids, _ = vq.kmeans(features[fit_on], count, rng=generator)
    require(
        len(centroids) == count,
        f"The examples form only {len(centroids)} distinct clusters; ask for fewer bins.",
    )
    return vq.vq(features, centroids)[0].astype(np.int32)
