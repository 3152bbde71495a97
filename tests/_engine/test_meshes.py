"""The library follows the shardings of the caller's mesh, and gives one device's results."""

import contextlib
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from helpers import KEY, adapted_scores, make_episodes, take
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import metadeconf as md

EPISODES = make_episodes(tasks=6)
KINDS = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)


def mesh_of(kind, data=3, model=1):
    return jax.make_mesh((data, model), ("data", "model"), axis_types=(kind, kind))


def on_tasks(mesh, episodes=EPISODES):
    return jax.device_put(episodes, NamedSharding(mesh, P("data")))


def learner_of(model, objective=None, **options):
    options = {"inner": md.InnerLoop(1, 0.1), "optimizer": optax.sgd(0.1, 0.9)} | options
    return md.learner(model, objective or md.regression(), **options)


def stepped(learner, episodes):
    state, info = md.meta_step(learner, md.init(learner, KEY, episodes), KEY, episodes)
    scores = adapted_scores(learner, state, take(jax.device_get(episodes), 0))
    outcome = (
        jax.tree.leaves(state.params),
        info,
        md.evaluate(learner, state, episodes).mean,
        scores,
    )
    return state, jax.device_get(outcome)


def assert_sharded_alike(state, other):
    for leaf, wanted in zip(jax.tree.leaves(state), jax.tree.leaves(other), strict=True):
        assert leaf.sharding.is_equivalent_to(wanted.sharding, leaf.ndim)


class Divided(nnx.Module):
    def __init__(self, axis=None, out_sharding=None):
        draw = nnx.initializers.lecun_normal()
        draw = nnx.with_partitioning(draw, (None, axis)) if axis else draw
        self.layer = nnx.Linear(3, 6, kernel_init=draw, rngs=nnx.Rngs(0))
        self.out_sharding = out_sharding

    def __call__(self, x):
        return jnp.tanh(self.layer(x, out_sharding=self.out_sharding))


@KINDS
@pytest.mark.parametrize("is_set", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_tasks_on_an_axis_give_one_devices_results(kind, is_set):
    mask = np.arange(5) < np.array([0, 5, 2, 5, 1, 4])[:, None]  # The first task is empty.
    episodes = EPISODES._replace(query=EPISODES.query._replace(mask=mask))
    model = md.models.mlp((4,), batch_norm=True)
    learner, mesh = (
        learner_of(model, regularizers=md.query_dropout(0.3), tasks_at_once=1),
        mesh_of(kind),
    )
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        state, outcome = stepped(learner, on_tasks(mesh, episodes))
    alone, expected = stepped(learner, episodes)
    chex.assert_trees_all_close(outcome, expected, atol=1e-5)
    chex.assert_trees_all_close(*jax.device_get((state.averages, alone.averages)), atol=1e-5)


@pytest.mark.slow
@KINDS
def test_annotated_weights_stay_divided_through_training_and_storage(kind, tmp_path):
    if kind == AxisType.Auto:
        pytest.importorskip("jax.experimental.shard_alike")
    with jax.set_mesh(mesh_of(kind, 1, 3)):
        learner = learner_of(Divided("model"), backbone=md.meta_sgd())
        first = md.init(learner, KEY, EPISODES)
        for steps in (1, 2):
            state = md.train(learner, [EPISODES], key=KEY, steps=steps, workdir=tmp_path / "run")
        md.save(tmp_path / "state", state)
        loaded = md.load(tmp_path / "state", learner)
        fast = md.adapt(learner, state, take(EPISODES.support, 0)).fast
    kernels = [leaf for leaf in jax.tree.leaves((first, fast)) if leaf.shape == (3, 6)]
    # The weight and its rate, the momentum of each, and the adapted weight.
    assert [leaf.addressable_shards[0].data.shape for leaf in kernels] == [(3, 2)] * 5
    assert_sharded_alike(state, first)
    assert_sharded_alike(loaded, first)
    alone = md.train(learner_of(Divided(), backbone=md.meta_sgd()), [EPISODES], key=KEY, steps=2)
    chex.assert_trees_all_close(
        *jax.device_get(list(map(md.parameters, (loaded, alone)))), atol=1e-5
    )


def test_a_linen_annotation_and_shardings_given_by_hand_are_followed(tmp_path):
    draw = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    learner, mesh = learner_of(nn.Dense(6, kernel_init=draw)), mesh_of(AxisType.Auto, 1, 3)
    with jax.set_mesh(mesh):
        state = md.init(learner, KEY, EPISODES)
        assert md.parameters(state)["model/kernel"].sharding.spec == P(None, "model")
        head = jax.device_put(md.parameters(state)["head/kernel"], P("model"))
        state = md.with_parameters(state, {"head/kernel": head})
        assert_sharded_alike(md.with_parameters(state, {"model/kernel": np.ones((3, 6))}), state)
        md.save(tmp_path, state)
        assert_sharded_alike(md.load(tmp_path, learner), state)
    assert_sharded_alike(md.load(tmp_path, learner, like=state), state)
    assert all(len(leaf.devices()) == 1 for leaf in jax.tree.leaves(md.load(tmp_path, learner)))


def test_a_model_that_is_written_for_explicit_axes_gets_them():
    with jax.set_mesh(mesh_of(AxisType.Explicit, 1, 3)):
        outcome = stepped(learner_of(Divided("model", P(None, "model"))), EPISODES)[1]
    chex.assert_trees_all_close(outcome, stepped(learner_of(Divided()), EPISODES)[1], atol=1e-5)


@KINDS
def test_devices_work_under_a_mesh_of_as_many(kind):
    model = md.models.mlp((4,))
    with jax.set_mesh(mesh_of(kind)):
        outcome = stepped(learner_of(model, devices=jax.devices()), EPISODES)[1]
        with pytest.raises(md.InputError, match="2 devices, and the mesh that is set has 3"):
            md.init(learner_of(model, devices=jax.devices()[:2]), KEY, EPISODES)
    chex.assert_trees_all_close(outcome, stepped(learner_of(model), EPISODES)[1], atol=1e-5)


@pytest.mark.slow
@KINDS
def test_devices_share_a_samplers_tasks_under_a_mesh(kind):
    model, x = md.models.mlp((4,)), EPISODES.query.x.reshape(-1, 3)
    sampler = md.data.task_sampler(x, x[:, :1], np.arange(30) // 5, shots=2, queries=2)
    alone = md.train(learner_of(model), sampler, key=KEY, steps=2, task_batch=4)
    with jax.set_mesh(mesh_of(kind)):
        shared = learner_of(model, devices=jax.devices())
        state = md.train(shared, sampler, key=KEY, steps=2, task_batch=4)
    chex.assert_trees_all_close(*jax.device_get((state.params, alone.params)), atol=1e-5)


@pytest.mark.parametrize("backbone", [md.maml(), md.ridge()], ids=lambda part: part.name)
def test_no_device_gathers_the_batch_even_where_a_cpu_loops_over_tasks(backbone):
    episodes, mesh = make_episodes(tasks=21, row=(4, 4, 1)), mesh_of(AxisType.Auto)
    learner = learner_of(md.models.convnet(2, blocks=1), backbone=backbone, tasks_at_once=7)
    state = md.init(learner, KEY, episodes)
    step = jax.jit(lambda episodes: md.meta_step(learner, state, KEY, episodes)[1])
    compiled = step.lower(on_tasks(mesh, episodes)).compile()
    assert "all-reduce" in compiled.as_text()
    assert not re.search(r"\[21,\S* all-gather", compiled.as_text())
    found = jax.device_get(compiled(on_tasks(mesh, episodes)))
    chex.assert_trees_all_close(found, jax.device_get(step(episodes)), rtol=1e-4)
