"""Small tasks and shortcuts that the tests share."""

import contextlib
import functools
import io
import json
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import metadeconf as md
from experiments.harness.launch import all_flags

ROOT = Path(__file__).parents[2]
KEY = jax.random.key(0)


def make_episodes(
    *, tasks=3, support=4, query=5, row=(3,), targets=1, ways=None, bins=None, seed=0, dtype="f4"
):
    generator = np.random.default_rng(seed)

    def rows(count):
        x = generator.normal(size=(tasks, count, *row)).astype(dtype)
        if ways:
            y = generator.integers(ways, size=(tasks, count))
        else:
            y = generator.normal(size=(tasks, count, targets)).astype(dtype)
        return md.Rows(x, y, bins=generator.integers(bins, size=(tasks, count)) if bins else None)

    return md.Episodes(rows(support), rows(query))


def take(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def in_float64(state):
    return jax.tree.map(
        lambda leaf: leaf.astype(float) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, state
    )


@functools.partial(jax.jit, static_argnums=0)  # One program compiles sooner than its two halves.
def loss_and_gradient(learner, state, episodes, key=KEY):
    return jax.value_and_grad(
        lambda params: md.meta_loss(learner, state.replace(params=params), key, episodes)
    )(state.params)


def adapted_scores(learner, state, task, **options):
    return md.predict(learner, md.adapt(learner, state, task.support, **options), task.query.x)


def head_of(state):
    head = state.params["weights"]["head"]
    return np.asarray(head["kernel"]), np.asarray(head["bias"])


def with_head(state, kernel, bias):
    head = {"kernel": jnp.asarray(kernel, "f4"), "bias": jnp.asarray(bias, "f4")}
    weights = state.params["weights"] | {"head": head}
    return state.replace(params=state.params | {"weights": weights})


def build(episodes, *regularizers, model=None, ways=None, **options):
    """A learner with two inner steps of 0.1 on a small smooth network, and its first state."""
    learner = md.learner(
        model or md.models.mlp((6, 4), activation=jnp.tanh, first_bias_range=1.0),
        md.classification(ways) if ways else md.regression(),
        regularizers=regularizers,
        **{"inner": md.InnerLoop(2, 0.1), **options},
    )
    return learner, md.init(learner, KEY, episodes)


def with_part_params(state, index, params):
    parts = [params if place == index else part for place, part in enumerate(state.params["parts"])]
    return state.replace(params=state.params | {"parts": parts})


@contextlib.contextmanager
def quick_fits(*, references=False, audit=False, plots=False, all_folds=False, refit=True):
    """Makes `auto.fit` use fewer episodes, and leave out the work that a test does not look at.

    Use it in a `with` statement, or as a test's decorator.

    Args:
        references: Whether to fit any reference but the support set's mean.
        audit: Whether to audit. The command's output and `str(results)` need it.
        plots: Whether to compute the plots' data, and to replay searches.
        all_folds: Whether to use the usual four folds and ensemble members, or only two.
        refit: Whether to train again on all tasks, or to store the folds' models.
    """
    from metadeconf.auto.predictors.methods import Method

    patches = {
        "dataset.tasks._EPISODES": 128,
        "dataset.tasks._CLASS_EPISODES": 64,
        "predictors.boosting._STACKED_ROWS": 8000,
        "evaluation.diagnostics._EPISODES": 64,
    }
    if not references:
        patches["selection.plan.references"] = lambda *_: [Method("mean")]
    if not audit:
        patches["evaluation.final_scores._audits"] = lambda *_: {}
    if not plots:
        patches["evaluation.final_scores._plots"] = patches["fitting.replayed"] = lambda *_: {}
    if not all_folds:
        patches["dataset.splitting._TRAINING_FOLDS"] = 1
    if not refit:
        patches["selection.search.Search.refit"] = lambda _, choice, fallback: (choice, None)
    with contextlib.ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(f"metadeconf.auto.{name}", value))
        yield


def dataset_of(table, **options):
    from metadeconf.auto.dataset.loading import load_dataset, open_data
    from metadeconf.auto.dataset.settings import Settings

    settings = Settings(**{"task": "task", "target": "y"} | options)
    return load_dataset(open_data(table, settings), settings)


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return content.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def benchmark_of(experiment, *arguments):
    flags = all_flags(experiment.__name__.split(".")[-1], experiment.define_flags)
    return experiment.build(flags.parse(arguments, ""))


def results_of(experiment, data_dir, workdir, *arguments):
    """Runs an experiment for two small steps."""
    short = "--steps=2 --task_batch=2 --inner_steps=1 --test_inner_steps=1"
    few = "--validation_tasks=3 --test_tasks=3"
    places = [f"--data_dir={data_dir}", f"--workdir={workdir}"]
    experiment.main([*arguments, *short.split(), *few.split(), *places])
    return json.loads((workdir / "results.json").read_text())


def up_to_second_derivatives(function, *inputs):
    def scalar(*inputs):
        return jnp.sum(jnp.sin(function(*inputs)))

    gradient = jax.grad(scalar, range(len(inputs)))

    def gradient_size(*inputs):
        return sum(jnp.sum(leaf**2) for leaf in gradient(*inputs))

    return (
        function(*inputs),
        gradient(*inputs),
        jax.grad(gradient_size, range(len(inputs)))(*inputs),
    )
