"""A meta-learner as a predictor, and its training on a dataset."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct

import metadeconf as md
from metadeconf.analysis.evaluation import Estimate
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.predictors.base import LEVEL, Prediction
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.auto.predictors.recipes import Recipe
from metadeconf.backbones.bayesian import Bayesian
from metadeconf.backbones.closed_form import ClosedForm
from metadeconf.data.samplers import Sampler
from metadeconf.episodes import Episodes, Rows
from metadeconf.errors import require
from metadeconf.spread import map_tasks
from metadeconf.training.workdir import Workdir

_TASK_BATCH, _IMAGE_TASK_BATCH = 8, 2
_VALIDATIONS = 5
_CLUSTERED_ROWS, _CLASSIFIER_STEPS = 5000, 200


@dataclasses.dataclass(frozen=True)
class Network:
    recipe: Recipe
    learner: md.Learner
    state: md.State

    @classmethod
    def load(cls, folder: Path, stored: dict[str, Any]) -> "Network":
        recipe = Recipe(**stored)
        learner = recipe.learner()
        return cls(recipe, learner, md.load(folder / "state", learner))

    def save(self, folder: Path) -> dict[str, Any]:
        md.save(folder / "state", self.state)
        return dataclasses.asdict(self.recipe)

    def __call__(self, episodes: Episodes) -> Prediction:
        return Prediction(*jax.device_get(_predict(self.learner, self.state, episodes)))

    def with_ways(self, ways: int) -> "Network":
        require(
            isinstance(self.learner.backbone, ClosedForm),
            f"The support set has {ways} classes, and {self.recipe.backbone} was fitted for "
            f"{self.recipe.ways}; fit with --ways={ways}, or with --method=protonet.",
        )
        recipe = dataclasses.replace(self.recipe, ways=ways)
        state = self.state.replace(signature=self.state.signature._replace(outputs=ways))
        return Network(recipe, recipe.learner(), state)


@functools.partial(jax.jit, static_argnums=0)
def _predict(learner: md.Learner, state: md.State, episodes: Episodes) -> tuple[jax.Array, ...]:
    def one_task(state: md.State, task: Episodes, key: jax.Array) -> tuple[jax.Array, ...]:
        inputs = (learner, md.adapt(learner, state, task.support), task.query.x)
        if learner.objective.ways:
            return (md.predict_distribution(*inputs),)
        if isinstance(learner.backbone, Bayesian):
            return md.predict(*inputs), md.predict_distribution(*inputs, level=LEVEL)[:, 0]
        return (md.predict(*inputs),)

    return map_tasks(learner, one_task, state, episodes, jax.random.key(0))


class _InputSampler(Sampler):
    """Looks up the rows that `draws` names, and prepares them as prediction will."""

    draws: Sampler
    stored: jax.Array
    bins: jax.Array | None
    schema: Schema = struct.field(pytree_node=False)
    preparation: Preparation = struct.field(pytree_node=False)

    def sample(self, key: jax.Array, tasks: int) -> Episodes:
        return self.preparation.apply(
            Episodes._make(map(self._rows, self.draws.sample(key, tasks)))
        )

    def _rows(self, rows: Rows) -> Rows:
        bins = None if self.bins is None else self.bins[rows.x]
        return rows._replace(x=self.schema.decode(self.stored[rows.x]), bins=bins)


def train_network(
    recipe: Recipe,
    dataset: Dataset,
    preparation: Preparation,
    validate: Callable[[Network], Estimate],
    workdir: Workdir,
    seconds: float,
) -> tuple[Network, list[dict[str, Any]], float]:
    """The state that did best on validation tasks, a record of each validation, and the time that
    the outer steps took, which `seconds` limits."""
    from metadeconf.training.loop import Schedule, train  # Slow to import, and predict has no need.

    learner = recipe.learner()
    bins = _class_bins(recipe, dataset) if recipe.ways and "bins" in recipe.regularizers else None
    draws, stored = dataset.tasks.sampler("train"), jnp.asarray(dataset.stored)
    task_batch = _IMAGE_TASK_BATCH if recipe.images else _TASK_BATCH
    progress = train(
        learner,
        _InputSampler(draws, stored, bins, dataset.schema, preparation),
        lambda state: validate(Network(recipe, learner, state)),
        jax.random.key(dataset.seed),
        Schedule(recipe.steps, task_batch, -(-recipe.steps // _VALIDATIONS), seconds),
        workdir,
    )
    return Network(recipe, learner, progress.best), progress.history, progress.seconds


def _class_bins(recipe: Recipe, dataset: Dataset) -> jax.Array:
    training = np.flatnonzero(dataset.tasks.rows_in("train"))
    sampled = np.zeros(len(training), bool)
    sampled[np.random.default_rng(dataset.seed).permutation(len(training))[:_CLUSTERED_ROWS]] = True
    network = recipe.network()
    found = md.data.cluster_bins(
        network if recipe.images else nn.Sequential([dataset.schema.decode, network]),
        jax.random.key(dataset.seed),
        dataset.stored[training],
        dataset.tasks.labels[training],
        recipe.bins,
        fit_on=sampled,
        steps=min(_CLASSIFIER_STEPS, recipe.steps),
        cache=False,
    )
    return jnp.zeros(len(dataset.stored), jnp.int32).at[training].set(found)
