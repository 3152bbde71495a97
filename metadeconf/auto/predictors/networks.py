"""A meta-learner as a predictor, and its training."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct

import metadeconf as md
from metadeconf._engine.first_state import abstract_state
from metadeconf._engine.speed.spread import map_tasks
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.predictors.architecture import Architecture, averaged_params, built
from metadeconf.auto.predictors.base import LEVEL, Prediction, Stage
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.auto.predictors.recipes import Recipe
from metadeconf.auto.predictors.training_set import TrainingSet
from metadeconf.backbones.bayesian import Bayesian
from metadeconf.base.closed_form import ClosedForm
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import DivergenceError, require
from metadeconf.base.signature import Signature
from metadeconf.data.samplers import Sampler
from metadeconf.training.programs import run_compiled
from metadeconf.training.stepper import CompiledStepper, take_steps
from metadeconf.training.storage import from_named_arrays, named_arrays

_CLUSTERED_ROWS, _CLASSIFIER_STEPS = 5000, 200


@dataclasses.dataclass(frozen=True)
class Network:
    """`weights` are a state's parameters and constants, by name."""

    architecture: Architecture
    signature: Signature
    weights: dict[str, np.ndarray]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Network":
        signature = Signature.plain(*stored["signature"])
        return cls(Architecture(**stored["architecture"]), signature, stored["weights"])

    def to_dict(self) -> dict[str, Any]:
        signature = list((self.signature.as_plain() or {}).values())
        return vars(self) | {"architecture": vars(self.architecture), "signature": signature}

    def __call__(self, episodes: Episodes, bounds: bool = False) -> Prediction:
        learner = self.architecture.learner()
        bounds = bounds and isinstance(learner.backbone, Bayesian) and not learner.objective.ways
        made = run_compiled(_predict, (learner, self.signature, bounds), self.weights, episodes)
        return Prediction(*jax.device_get(made))

    def with_ways(self, ways: int) -> "Network":
        """Returns a copy for tasks that bring their own classes, and more of them than in
        training."""
        backbone = self.architecture.learner().backbone
        require(
            isinstance(backbone, ClosedForm) and backbone.name != "task_prior",
            f"The support set has {ways} classes, and {backbone.name} was fitted for "
            f"{self.architecture.ways}; fit with --ways={ways}, or with --method=protonet.",
        )
        architecture = dataclasses.replace(self.architecture, ways=ways)
        return Network(architecture, self.signature, self.weights)


def _predict(
    learner: md.Learner, signature: Signature, bounds: bool, weights: Any, episodes: Episodes
) -> tuple[jax.Array, ...]:
    def one_task(state: md.State, task: Episodes, key: jax.Array) -> tuple[jax.Array, ...]:
        inputs = (learner, md.adapt(learner, state, task.support), task.query.x)
        if learner.objective.ways:
            return (md.predict_distribution(*inputs),)
        if bounds:
            return md.predict(*inputs), md.predict_distribution(*inputs, level=LEVEL)
        return (md.predict(*inputs),)

    like = _for_prediction(abstract_state(learner, signature))
    state = from_named_arrays(weights, like, Path("The stored model"))
    return map_tasks(learner, one_task, state, episodes, jax.random.key(0))


def _for_prediction(state: md.State) -> md.State:
    return state.replace(step=None, optimizer_state=None)


class _InputSampler(Sampler):
    """Picks among episodes that were `drawn` before, and prepares them as prediction will.

    Drawing rows inside the training loop would take longer to compile than all the rest of it.
    """

    drawn: Episodes
    stored: jax.Array
    bins: jax.Array | None
    preparation: Preparation
    schema: Schema = struct.field(pytree_node=False)

    def sample(self, key: jax.Array, tasks: int) -> Episodes:
        places = jax.random.bits(key, (tasks,)) % len(self.drawn.query.x)
        drawn = jax.tree.map(lambda leaf: leaf[places], self.drawn)
        if self.bins is not None:
            drawn = Episodes._make(rows._replace(bins=self.bins[rows.x]) for rows in drawn)
        return self.preparation.apply(self.schema.inputs(self.stored, drawn))


def train_network(
    architecture: Architecture, recipe: Recipe, training: TrainingSet, done: Sequence[Stage]
) -> Iterator[Stage]:
    """Yields the stages that follow those that are `done`.

    Once the time has run out, or training has diverged, the last good stage is repeated.
    """
    ends = sorted({math.ceil(share * architecture.outer["steps"]) for share in recipe.stages})
    if len(done) == len(ends):
        return
    learner, dataset = architecture.learner(), training.dataset
    task_batch = recipe.tasks_in_a_step(dataset)
    drawn, bins = training.drawn(), _class_bins(architecture, dataset)
    sampler = jax.device_put(
        _InputSampler(drawn, dataset.stored_on_device, bins, training.preparation, dataset.schema)
    )
    init_key, train_key = jax.random.split(training.key)
    state = run_compiled(_first_state, (learner, task_batch), sampler, init_key)
    last = done[-1] if done else None
    if last and last.checkpoint:
        state = from_named_arrays(last.checkpoint, state, Path("The checkpoint"))
    program = functools.partial(run_compiled, take_steps, (learner, task_batch))
    stepper = CompiledStepper(
        learner, sampler, train_key, task_batch, lambda _: training.check_in(), program
    )
    left = training.seconds
    for end in ends[len(done) :]:
        if last is None or (last.checkpoint and left > 0):
            state, _, seconds = stepper.advance(state, end, left)
            left, checkpoint = left - seconds, named_arrays(state)
            if all(np.isfinite(leaf).all() for leaf in checkpoint.values()):
                weights = named_arrays(
                    _for_prediction(state.replace(params=averaged_params(state)))
                )
                network = Network(architecture, state.signature, weights)
                last = Stage(network, int(state.step), checkpoint=checkpoint)
            elif last is None:
                raise DivergenceError("The loss or its gradient is not finite.")
            else:
                last = last._replace(checkpoint=None)
        yield last._replace(cut_short=last.steps < end and left <= 0)


def _first_state(learner: md.Learner, tasks: int, sampler: Sampler, key: jax.Array) -> md.State:
    # Only the shapes matter, and drawing real episodes would take longer to compile.
    shapes = jax.eval_shape(lambda: sampler.sample(key, tasks))
    return md.init(learner, key, jax.tree.map(jnp.ones_like, shapes))


def _class_bins(architecture: Architecture, dataset: Dataset) -> jax.Array | None:
    """Returns each row's cluster, which is its bin where the labels are classes.

    The clusters are found once for all folds, on the training split.
    """
    count = dict(architecture.regularizers).get("bins", {}).get("count")
    if not (count and architecture.ways):
        return None

    def cluster() -> jax.Array:
        tasks, schema, network = dataset.tasks, dataset.schema, built(architecture.network)
        rows = np.flatnonzero(tasks.rows_in(tasks.in_split("train")))
        sampled = np.zeros(len(dataset.stored), bool)
        sampled[np.random.default_rng(dataset.seed).permutation(rows)[:_CLUSTERED_ROWS]] = True
        found = md.data.cluster_bins(
            network
            if schema.image_size
            else nn.Sequential([jnp.nan_to_num, schema.decode, network]),
            dataset.key(0),
            dataset.stored,
            tasks.labels,
            count,
            fit_on=sampled,
            steps=min(_CLASSIFIER_STEPS, architecture.outer["steps"]),
            cache=False,
        )
        return jnp.asarray(found)

    return dataset.shared("bins", cluster)
