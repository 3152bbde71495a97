"""How tasks are laid out over simulated devices, and the type they run in."""

import dataclasses
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from helpers import KEY, build, make_episodes, take

import metadeconf as md
from experiments.harness.machine import devices_for, job_environments, visible_gpus
from metadeconf._engine.speed.devices import copied_to

DEVICES = jax.devices("cpu")
# Dropout draws by task, and the others look across the whole batch.
PARTS = (md.query_dropout(0.3), md.feature_swap([1]), md.taml(), md.weight_decay(0.1))


@pytest.mark.parametrize(
    ("tasks", "devices", "at_once"), [(7, 3, 2), pytest.param(2, 3, None, marks=pytest.mark.slow)]
)
def test_the_layout_does_not_change_the_result(tasks, devices, at_once):
    episodes = make_episodes(tasks=tasks)
    alone, _ = build(episodes, *PARTS, optimizer=optax.sgd(0.1))
    shared = dataclasses.replace(alone, devices=tuple(DEVICES[:devices]), tasks_at_once=at_once)

    def outcome(learner):
        key, placed = copied_to(learner.devices, (KEY, episodes))
        stepped = md.meta_step(learner, md.init(learner, key, placed), key, placed)
        return jax.device_get((stepped, tuple(md.evaluate(learner, stepped[0], placed, key=key))))

    chex.assert_trees_all_close(outcome(shared), outcome(alone), atol=1e-5)


@pytest.mark.slow
def test_the_loss_on_several_devices_can_be_differentiated():
    episodes = make_episodes(row=(6, 6, 1), ways=2)
    model, optimizer = md.models.convnet(5, blocks=2), optax.sgd(1.0)
    alone, state = build(episodes, model=model, ways=2, optimizer=optimizer)
    shared = dataclasses.replace(alone, devices=tuple(DEVICES[:2]))
    gradient = jax.grad(
        lambda params: md.meta_loss(shared, state.replace(params=params), KEY, episodes)
    )(md.init(shared, KEY, episodes).params)
    moved = optax.tree.sub(state.params, md.meta_step(alone, state, KEY, episodes)[0].params)
    chex.assert_trees_all_close(*jax.device_get((gradient, moved)), atol=1e-5)


@pytest.mark.parametrize("varying", ["x", "y"])
def test_a_shard_map_that_would_mix_the_tasks_gradients_is_refused(varying):
    episodes = make_episodes(tasks=2)
    task = take(episodes.support, 0)
    learner, state = build(episodes)
    adapt = jax.shard_map(
        lambda shard: md.adapt(learner, state, task._replace(**{varying: shard[0]})).fast,
        mesh=jax.sharding.Mesh(DEVICES[:2], "own"),
        in_specs=jax.P("own"),
        out_specs=jax.P("own"),
    )
    with pytest.raises(md.InputError, match="check_vma=False"):
        jax.eval_shape(adapt, getattr(episodes.support, varying))


def test_each_device_draws_only_its_own_tasks():
    drawn = []

    class Recording(md.data.samplers.PoolSampler):
        def sample_task(self, key, place):
            jax.debug.callback(lambda *pair: drawn.append(pair), jax.lax.axis_index("tasks"), place)
            return place

    batch = jax.jit(lambda: Recording().on_batch(lambda batch: batch, KEY, 4, tuple(DEVICES[:2])))()
    jax.effects_barrier()
    np.testing.assert_array_equal(batch, range(4))
    assert sorted(np.array(drawn).tolist()) == [[0, 0], [0, 1], [1, 2], [1, 3]]


def test_an_experiment_takes_no_more_devices_than_help(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: DEVICES)
    assert [len(devices_for(tasks, None) or [0]) for tasks in (1, 2, 3, 4, 5)] == [1, 2, 3, 2, 3]
    assert devices_for(8, 1) is None


def test_every_host_gets_real_tasks(monkeypatch):
    devices = [types.SimpleNamespace(process_index=host) for host in (0, 0, 0, 1, 1, 1)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    assert [device.process_index for device in devices_for(4, None)] == [0, 0, 1, 1]


@pytest.mark.parametrize("devices", [2, [], "cpu", DEVICES[:1] * 2])
def test_anything_but_a_list_of_different_devices_is_refused(devices):
    with pytest.raises(md.InputError, match="give a list of different devices"):
        md.learner(md.models.mlp(()), md.regression(), devices=devices)


def test_chunks_and_remat_bound_the_compiled_memory():
    def temporary_bytes(tasks, steps, remat):
        episodes = make_episodes(tasks=tasks, support=200, row=(1,))
        inner = md.InnerLoop(steps, 0.1, remat=remat)
        learner = md.learner(md.models.mlp((16, 16)), md.regression(), inner=inner, tasks_at_once=2)
        state = jax.eval_shape(lambda: md.init(learner, KEY, episodes))
        step = jax.jit(md.meta_step, static_argnums=0).lower(learner, state, KEY, episodes)
        return step.compile().memory_analysis().temp_size_in_bytes

    base = temporary_bytes(4, 20, remat=False)
    assert temporary_bytes(40, 20, remat=False) < 1.2 * base
    assert temporary_bytes(4, 20, remat=True) < 0.3 * base


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "row"),
    [
        (md.models.mlp((16, 16), batch_norm=True), (16,)),
        (md.models.convnet(5, blocks=2), (6, 6, 1)),
    ],
)
def test_bfloat16_computes_nearly_the_same_step_and_keeps_float32_weights(model, row):
    episodes = make_episodes(row=row, ways=2)
    options = {"model": model, "ways": 2, "optimizer": optax.sgd(1.0), "inner": md.InnerLoop(2)}
    full, state = build(episodes, **options)
    narrow, _ = build(episodes, **options, compute_dtype=jnp.bfloat16)
    (full_state, full_info), (narrow_state, info) = (
        md.meta_step(x, state, KEY, episodes) for x in (full, narrow)
    )
    chex.assert_trees_all_equal_dtypes(narrow_state, state)
    assert 0 < abs(info.loss / full_info.loss - 1) < 0.03
    assert (
        optax.tree.norm(optax.tree.sub(full_state.params, narrow_state.params))
        < 0.3 * info.gradient_norm
    )


def test_bfloat16_leaves_a_recurrent_state_its_own_type():
    episodes, model = make_episodes(row=(4, 3)), nn.RNN(nn.SimpleCell(4))
    learner, state = build(episodes, model=model, compute_dtype=jnp.bfloat16)
    assert jax.eval_shape(lambda: md.meta_loss(learner, state, KEY, episodes)).dtype == "float32"


def test_jobs_get_a_gpu_each_while_there_are_enough(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, 5")
    enough, shared = (job_environments(jobs, visible_gpus()) for jobs in (2, 3))
    assert enough == [{"CUDA_VISIBLE_DEVICES": name} for name in "25"]
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in shared] == ["2", "5", "2"]
    assert {environment["XLA_PYTHON_CLIENT_PREALLOCATE"] for environment in shared} == {"false"}
