import dataclasses
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, ROOT, adapted_scores, make_episodes, take
from scipy import stats

import metadeconf as md

EPISODES = make_episodes(tasks=5)
LEARNER = md.learner(
    md.models.mlp((6,)),
    md.regression(),
    regularizers=(md.query_dropout(0.3), md.bins(3, label_range=(-2, 2))),
    inner=md.InnerLoop(2, 0.05, step_weights=md.annealed_weights(10)),
    optimizer=optax.sgd(0.1, momentum=0.9),
)


@pytest.fixture(scope="module")
def state():
    return md.init(LEARNER, KEY, EPISODES)


def test_a_step_moves_every_weight_and_keeps_the_structure(state):
    stepped, info = md.meta_step(LEARNER, state, KEY, EPISODES)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, stepped)
    chex.assert_shape(list(info), ())
    assert stepped.step == 1
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), state, stepped)))
    np.testing.assert_allclose(info.loss, md.meta_loss(LEARNER, state, KEY, EPISODES), rtol=1e-6)


def test_steps_in_a_scan_equal_steps_in_a_loop(state):
    keys = jax.random.split(KEY, 3)
    scanned, infos = jax.lax.scan(
        lambda state, key: md.meta_step(LEARNER, state, key, EPISODES), state, keys
    )
    for key in keys:
        state, info = md.meta_step(LEARNER, state, key, EPISODES)
    chex.assert_trees_all_close((scanned, take(infos, -1)), (state, info), rtol=1e-4, atol=1e-6)


def test_whole_learners_can_be_vmapped_over_seeds():
    def train(key):
        return md.meta_step(LEARNER, md.init(LEARNER, key, EPISODES), key, EPISODES)

    keys = jax.random.split(KEY, 2)
    chex.assert_trees_all_close(take(jax.vmap(train)(keys), 1), train(keys[1]), atol=1e-5)


def test_adapt_and_predict_can_be_vmapped_over_tasks(state):
    scores = jax.jit(jax.vmap(lambda task: adapted_scores(LEARNER, state, task)))(EPISODES)
    chex.assert_shape(scores, (5, 5, 1))
    np.testing.assert_allclose(scores[3], adapted_scores(LEARNER, state, take(EPISODES, 3)), 1e-4)


def test_several_steps_trace_the_model_once():
    traces = []

    def apply(weights, x):
        traces.append(1)
        return jnp.tanh(x * weights)

    learner = md.learner((lambda key, x: 1.0, apply), md.regression())
    state, _ = md.meta_step(learner, md.init(learner, KEY, EPISODES), KEY, EPISODES)
    traces.clear()
    for seed in range(1, 4):
        state, _ = md.meta_step(
            learner, state, jax.random.key(seed), make_episodes(tasks=5, seed=seed)
        )
    assert not traces


@pytest.mark.parametrize("tasks_at_once", [1, 2])
def test_how_tasks_are_spread_does_not_change_the_result(state, tasks_at_once):
    spread = dataclasses.replace(LEARNER, tasks_at_once=tasks_at_once)
    chex.assert_trees_all_close(
        md.meta_step(spread, state, KEY, EPISODES),
        md.meta_step(LEARNER, state, KEY, EPISODES),
        atol=1e-5,
    )


@pytest.mark.parametrize("transductive", [False, True])
def test_a_batch_equals_a_loop_over_adapt_and_predict(transductive):
    model = md.models.mlp((6,), batch_norm=True)
    learner = md.learner(model, md.regression(), transductive=transductive)
    state = md.init(learner, KEY, EPISODES)
    tasks = [take(EPISODES, index) for index in (4, 2, 0, 1, 3)]
    errors = [np.mean((adapted_scores(learner, state, task) - task.query.y) ** 2) for task in tasks]
    assert md.meta_loss(learner, state, KEY, EPISODES) == pytest.approx(np.mean(errors), rel=1e-5)
    expected = (np.mean(errors), stats.t.ppf(0.975, 4) * stats.sem(errors), 5)
    assert md.evaluate(learner, state, EPISODES) == pytest.approx(expected, rel=1e-4)


def test_the_key_decides_the_loss_in_either_key_format(state):
    loss = md.meta_loss(LEARNER, state, jax.random.key(1), EPISODES)
    assert loss == md.meta_loss(LEARNER, state, jax.random.PRNGKey(1), EPISODES)
    assert loss != md.meta_loss(LEARNER, state, jax.random.key(2), EPISODES)


def test_importing_has_no_side_effects():
    program = """
import sys
import chex, flax.linen, flax.nnx, jax, optax
from absl import flags
before = set(flags.FLAGS), dict(jax.config.values)
from metadeconf import meta_step
assert (set(flags.FLAGS), dict(jax.config.values)) == before
heavy = {"tensorflow", "tensorflow_datasets", "rdkit", "pandas", "matplotlib", "torch"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_commands_help_loads_no_heavy_package():
    program = "import sys, metadeconf.cli; assert not {'jax', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_a_convolutional_step_lowers_for_accelerators(backend, platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    episodes = make_episodes(row=(8, 8, 1), ways=2, bins=2)
    parts = (md.query_dropout(0.1), md.bins(2))
    learner = md.learner(md.models.convnet(2, blocks=2), md.classification(2), regularizers=parts)
    state = jax.eval_shape(lambda: md.init(learner, KEY, episodes))
    step = jax.jit(lambda state, episodes: md.meta_step(learner, state, KEY, episodes))
    exported = jax.export.export(step, platforms=[platform])(state, episodes)
    assert ("stablehlo.convolution" in exported.mlir_module()) == (backend == "tpu")
