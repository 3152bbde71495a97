"""Trains a meta-learner's network with JAX, and yields a predictor at each stage."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct

import metadeconf as md
from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.predictors.architecture import Architecture
from metadeconf.auto.predictors.base import Predictor, Stage
from metadeconf.auto.predictors.cures import shrunk
from metadeconf.auto.predictors.learners import adjusted, averaged_params, built, learner_of
from metadeconf.auto.predictors.mixture import ServedMixture
from metadeconf.auto.predictors.network_runs import for_library
from metadeconf.auto.predictors.networks import Network
from metadeconf.auto.predictors.preparation import Inputs, Preparation
from metadeconf.auto.predictors.prior import ServedPrior
from metadeconf.auto.predictors.recipes import NOISE, SLOW, SLOW_PACE, Recipe
from metadeconf.auto.predictors.training_set import TrainingSet
from metadeconf.backbones.mixture import Mixture
from metadeconf.backbones.task_prior import TaskPrior
from metadeconf.base.errors import DivergenceError
from metadeconf.data.samplers import Sampler
from metadeconf.gp.conditioning import Propagation
from metadeconf.gp.likelihoods import Likelihood, Normal
from metadeconf.training.arrays import from_named_arrays, named_arrays
from metadeconf.training.programs import run_compiled
from metadeconf.training.serving import for_prediction
from metadeconf.training.stepper import CompiledStepper, take_steps

# Round limits on the rows and the training steps from which `_class_bins` finds its clusters.
_CLUSTERED_ROWS, _CLASSIFIER_STEPS = 5000, 200
# Settings that only the served prior has, since training seldom meets an outlying label or task:
# the sweeps of approximate inference, and the prior probability of a strange task. Both are rules
# of thumb.
_SERVED = {"propagation": Propagation(sweeps=4), "strange_share": 3e-4}

jax.tree_util.register_dataclass(Inputs)
jax.tree_util.register_dataclass(Preparation)


class _InputSampler(Sampler):
    """Samples training batches from episodes that were drawn in advance, and prepares them.

    Drawing rows inside the training loop would take longer to compile than all the rest of it.

    Attributes:
        drawn: Episodes of row numbers, with encoded labels.
        stored: The table of inputs that those numbers refer to.
        bins: Each row's bin, from `_class_bins`.
        shrunken: The result of `shrunken_columns`.
    """

    drawn: Episodes
    stored: jax.Array
    bins: jax.Array | None
    shrunken: jax.Array | np.ndarray | None
    preparation: Preparation
    schema: Schema = struct.field(pytree_node=False)

    def sample(self, key: jax.Array, tasks: int) -> md.Episodes:
        width = 0 if self.shrunken is None else len(self.shrunken)
        random_bits = jax.random.bits(key, (tasks, 1 + width))
        drawn = self.drawn.for_tasks(random_bits[:, 0] % len(self.drawn.query.x))
        batch = self.schema.inputs(self.stored, drawn)
        if width:
            batch = shrunk(batch, self.shrunken, random_bits[:, 1:] / 2.0**32)
        episodes = for_library(self.preparation.arranged(batch))
        if self.bins is None:
            return episodes
        pairs = zip(episodes, drawn, strict=True)
        return md.Episodes._make(
            rows._replace(bins=self.bins[numbered.x]) for rows, numbered in pairs
        )


def architecture_for(recipe: Recipe, training: TrainingSet) -> Architecture:
    """Returns the architecture that a recipe gives for this training set."""
    dataset, preparation = training.dataset, training.preparation
    return recipe.architecture(training.regularizers, dataset, preparation, training.steps)


def train_network(recipe: Recipe, training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    """Trains a network, and yields the stages that follow those that are `done`.

    Once the time has run out, or training has diverged, the last good stage is repeated.
    """
    likelihood = training.preparation.prepared_likelihood
    encode, preparation = _for_training(training.preparation)
    architecture = architecture_for(recipe, dataclasses.replace(training, preparation=preparation))
    ends = sorted({math.ceil(share * architecture.outer["steps"]) for share in recipe.stages})
    if len(done) == len(ends):
        return
    learner, dataset = learner_of(architecture), training.dataset
    task_batch = recipe.tasks_in_a_step(dataset)
    drawn, stored = encode(training.drawn()), dataset.stored_on_device
    bins, cures = _class_bins(architecture, dataset), training.regularizers
    sampler = _InputSampler(drawn, stored, bins, training.shrunken, preparation, dataset.schema)
    sampler = jax.device_put(sampler)
    init_key, train_key = jax.random.split(training.key)
    state = run_compiled(_first_state, (learner, task_batch), sampler, init_key, brief=True)
    state = adjusted(state, SLOW_PACE if SLOW in cures else 1, NOISE in cures)
    last = done[-1] if done else None
    if last and last.checkpoint:
        state = from_named_arrays(last.checkpoint, state, Path("The checkpoint"))
    program = functools.partial(
        run_compiled, take_steps, (learner, task_batch), brief=training.brief
    )
    stepper = CompiledStepper(
        learner, sampler, train_key, task_batch, lambda _: training.check_in(), program
    )
    seconds_left = training.seconds
    for end in ends[len(done) :]:
        if last is None or (last.checkpoint and seconds_left > 0):
            state, _, seconds = stepper.advance(state, end, seconds_left)
            seconds_left, checkpoint = seconds_left - seconds, named_arrays(state)
            if all(np.isfinite(leaf).all() for leaf in checkpoint.values()):
                averaged = for_prediction(state.replace(params=averaged_params(state)))
                last = Stage(
                    _served(architecture, averaged, likelihood),
                    int(state.step),
                    checkpoint=checkpoint,
                )
            elif last is None:
                raise DivergenceError("The loss or its gradient is not finite.")
            else:
                last = dataclasses.replace(last, checkpoint=None)
        yield dataclasses.replace(last, cut_short=last.steps < end and seconds_left <= 0)


def _for_training(preparation: Preparation) -> tuple[Callable[[Episodes], Episodes], Preparation]:
    """Returns a function that encodes the labels, and the preparation for the compiled sampler.

    Labels that are normal on their latent scale are trained on there, so that all such likelihoods
    share one compiled program.
    """
    likelihood = preparation.prepared_likelihood
    if likelihood and preparation.inputs and likelihood.is_warped_normal:
        latent = dataclasses.replace(preparation, for_prior=False)
        return latent.encoded, dataclasses.replace(preparation, likelihood=Normal())
    return preparation.encoded, preparation


def _served(
    architecture: Architecture, state: md.State, likelihood: Likelihood | None
) -> Predictor:
    """Turns a training state into a predictor. On a table, a prior or a mixture needs no JAX."""
    backbone = learner_of(architecture).backbone
    if not (isinstance(backbone, TaskPrior | Mixture) and architecture.network[0] == "mlp"):
        signature = list((state.signature.as_plain() or {}).values())
        return Network(architecture, signature, named_arrays(state))
    weights, params = (
        named_arrays(state.params["weights"]),
        jax.device_get(state.params["parts"][0]),
    )
    kernels, biases = (
        [weights[name] for name in sorted(weights) if name.endswith(end)]
        for end in (".kernel", ".bias")
    )
    layers = [
        {"kernel": kernel, "bias": bias} for kernel, bias in zip(kernels, biases, strict=True)
    ]
    if isinstance(backbone, Mixture):
        return ServedMixture(params, layers)
    served: dict[str, Any] = {} if architecture.ways else _SERVED | {"likelihood": likelihood}
    return ServedPrior(
        dataclasses.replace(backbone.prior, **served), params, layers, architecture.ways
    )


def _first_state(learner: md.Learner, tasks: int, sampler: Sampler, key: jax.Array) -> md.State:
    """Initialises the learner for the sampler's batches."""
    # Only the shapes matter, and drawing real episodes would take longer to compile.
    shapes = jax.eval_shape(lambda: sampler.sample(key, tasks))
    return md.init(learner, key, jax.tree.map(jnp.ones_like, shapes))


def _class_bins(architecture: Architecture, dataset: Dataset) -> jax.Array | None:
    """Clusters the rows into bins for the cure `bins`, or returns None if it needs no clusters.

    Only classes need them. They are found once for all folds, on the training split.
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
            tasks.answers.y,
            count,
            fit_on=sampled,
            steps=min(_CLASSIFIER_STEPS, architecture.outer["steps"]),
            cache=False,
        )
        return jnp.asarray(found)

    return dataset.shared("bins", cluster)
