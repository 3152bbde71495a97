"""`md.train`, on samplers and on iterables."""

import itertools
import json
import shutil

import chex
import jax
import numpy as np
import optax
import pytest
from helpers import KEY, make_episodes

import metadeconf as md
from experiments.harness.run import Benchmark, run
from metadeconf.training.loop import Schedule, Training
from metadeconf.training.workdir import Workdir

EPISODES = make_episodes(bins=2)
LEARNER = md.learner(
    md.models.mlp(()), md.regression(), regularizers=md.bins(2), optimizer=optax.sgd(0.01)
)
OPTIONS = {"key": KEY, "task_batch": 3, "validate_every": 2}


def shifted(shift):
    return EPISODES._replace(query=EPISODES.query._replace(y=EPISODES.query.y + shift))


def batches():
    return (make_episodes(seed=seed, bins=2) for seed in itertools.count())


class Repeater(md.data.Sampler):
    """Serves the same tasks at each step, but NaN for a share of the keys."""

    bins: jax.Array
    nan_share: float = 0.0

    traceable = True

    def sample(self, key, tasks):
        spoil = jax.numpy.where(jax.random.uniform(key) < self.nan_share, np.nan, 0)
        return EPISODES._replace(query=shifted(spoil).query._replace(bins=self.bins))


SAMPLER = Repeater(np.zeros((3, 5), "i4"))


def test_it_takes_the_steps_of_a_plain_loop_from_any_source():
    class WithNumpy(md.data.Sampler):
        def sample(self, key, tasks, drawn=batches()):  # noqa: B008
            return next(drawn)

    first = expected = md.init(LEARNER, KEY, EPISODES)
    for batch in itertools.islice(batches(), 5):
        expected, _ = md.meta_step(LEARNER, expected, KEY, batch)
    for source in (batches(), list(itertools.islice(batches(), 5)), WithNumpy()):
        chex.assert_trees_all_equal(
            md.train(LEARNER, source, steps=5, state=first, **OPTIONS), expected
        )


@pytest.mark.slow
def test_batches_of_changing_size_in_refilled_arrays_take_the_steps_of_a_plain_loop():
    # Runs longer than a stack, of one batch, and of batches too large to stack.
    sizes = [3] * 35 + [2, 3, 3] + [900] * 2 + [2]
    plain = [make_episodes(seed=seed, tasks=tasks, bins=2) for seed, tasks in enumerate(sizes)]

    def refilled():
        buffers = jax.tree.map(np.array, plain[0])
        for batch, tasks in zip(plain, sizes, strict=True):
            if tasks == 3:
                jax.tree.map(np.copyto, buffers, batch)
            yield buffers if tasks == 3 else batch

    first = expected = md.init(LEARNER, KEY, EPISODES)
    for batch in plain:
        expected, _ = md.meta_step(LEARNER, expected, KEY, batch)
    trained = md.train(LEARNER, refilled(), key=KEY, steps=len(sizes), state=first)
    chex.assert_trees_all_close(trained, expected, atol=1e-6)
    chex.assert_trees_all_equal(first, md.init(LEARNER, KEY, EPISODES))  # It was not donated.


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("source", [[EPISODES], SAMPLER], ids=["list", "sampler"])
def test_an_optimizer_may_widen_its_state(source):
    wide = optax.GradientTransformation(
        lambda _: jax.numpy.zeros((), "bfloat16"),
        lambda updates, n, _: (updates, n + np.float32(1)),
    )
    learner = md.learner(LEARNER.model, md.regression(), optimizer=wide, inner=md.InnerLoop(0))
    count = md.train(learner, source, steps=3, **OPTIONS).optimizer_state
    assert (count, count.dtype) == (3, np.float32)


@pytest.mark.slow
def test_a_nan_is_reported_at_its_own_step_and_jax_can_name_its_operation():
    given = [EPISODES, shifted(np.nan), make_episodes(tasks=900, bins=2)]
    with pytest.raises(md.DivergenceError, match="at step 2"):
        md.train(LEARNER, given, key=KEY, steps=3)
    with jax.debug_nans(), pytest.raises(FloatingPointError, match=r"encountered in (?!while)"):
        md.train(LEARNER, given, key=KEY, steps=3)


def test_a_run_that_goes_on_from_a_state_draws_the_tasks_of_its_later_steps():
    class ByKey(md.data.Sampler):
        def sample(self, key, tasks):
            return make_episodes(seed=np.asarray(jax.random.key_data(key)), bins=2)

    half = md.train(LEARNER, ByKey(), steps=2, **OPTIONS)
    chex.assert_trees_all_equal(
        md.train(LEARNER, ByKey(), steps=4, state=half, **OPTIONS),
        md.train(LEARNER, ByKey(), steps=4, **OPTIONS),
    )


def test_a_list_starts_again_and_a_generator_that_ends_stops_the_run():
    assert md.train(LEARNER, [EPISODES], steps=5, **OPTIONS).step == 5
    with pytest.warns(UserWarning, match="ran out after step 3"):
        assert md.train(LEARNER, iter([EPISODES] * 3), steps=5, **OPTIONS).step == 3
    with pytest.raises(md.InputError, match=r"\[episodes\] for a single batch"):
        md.train(LEARNER, EPISODES, steps=5, **OPTIONS)


def test_the_best_state_on_validation_tasks_is_returned_and_patience_stops_the_run():
    # Training drives predictions up, and so away from the validation labels.
    taken = itertools.count()
    rising = (shifted(50) for _ in taken)
    best = md.train(LEARNER, rising, steps=99, validation=shifted(-50), patience=2, **OPTIONS)
    assert (best.step, next(taken)) == (2, 6)


def test_a_metric_of_unknown_direction_does_not_choose_the_state():
    objective = md.objective(optax.squared_error, lambda scores, y: -optax.squared_error(scores, y))
    learner = md.learner(md.models.mlp(()), objective, inner=md.InnerLoop(0))
    assert md.train(learner, [shifted(50)], steps=4, validation=shifted(50), **OPTIONS).step == 4


def test_a_run_on_a_generator_resumes_bit_for_bit_and_knows_its_learner_and_data(tmp_path):
    md.train(LEARNER, batches(), steps=4, workdir=tmp_path, **OPTIONS)
    resumed = md.train(LEARNER, batches(), steps=7, workdir=tmp_path, **OPTIONS)
    chex.assert_trees_all_equal(resumed, md.train(LEARNER, batches(), steps=7, **OPTIONS))
    assert list((tmp_path / "tensorboard").glob("events.*"))
    faster = md.learner(
        LEARNER.model, md.regression(), regularizers=md.bins(2), optimizer=optax.sgd(0.02)
    )
    for learner, source in ((faster, batches()), (LEARNER, [shifted(1)])):
        with pytest.raises(md.InputError, match="its learner or data differ"):
            md.train(learner, source, steps=9, workdir=tmp_path, **OPTIONS)


def test_on_a_gpu_the_steps_that_tell_runs_apart_take_full_precision(tmp_path, monkeypatch):
    def loss(scores, y):  # It stands for a GPU's rounding, which differs between processes.
        return optax.squared_error(scores, y) * (
            1 if jax.default_matmul_precision.value == "highest" else rounding
        )

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for steps, rounding in ((2, 1.0), (4, 1.01)):  # noqa: B007
        learner = md.learner(md.models.mlp(()), md.objective(loss))
        with jax.default_matmul_precision("default"):
            state = md.train(learner, [EPISODES], steps=steps, workdir=tmp_path, **OPTIONS)
        assert state.step == steps


def train_in(folder, steps, sampler=SAMPLER):
    workdir = Workdir(folder, {})
    with workdir.claimed(""):
        return Training(LEARNER, sampler, KEY, Schedule(steps, 3, 2)).run(EPISODES, workdir)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(tmp_path):
    good = train_in(tmp_path, 4)
    with pytest.raises(md.DivergenceError, match=r"at step 5.*step 4 is kept.*Lower the inner"):
        train_in(tmp_path, 100, SAMPLER.replace(nan_share=1.0))
    chex.assert_trees_all_equal(train_in(tmp_path, 4).state, good.state)


def test_resuming_keeps_the_bins_and_survives_damage(tmp_path):
    whole = train_in(tmp_path, 6)
    # As a kill leaves them: a checkpoint half written, and an old one half deleted.
    (tmp_path / "checkpoints" / "8.orbax-checkpoint-tmp" / "arrays").mkdir(parents=True)
    (tmp_path / "checkpoints" / "2" / "record").mkdir(parents=True)
    shutil.rmtree(tmp_path / "checkpoints" / "6" / "arrays")
    with pytest.raises(md.InputError, match="damaged; delete it"):
        train_in(tmp_path, 6)
    shutil.rmtree(tmp_path / "checkpoints" / "6")
    resumed = train_in(tmp_path, 6, SAMPLER.replace(bins=SAMPLER.bins + 1))
    chex.assert_trees_all_equal(resumed.arrays, whole.arrays)
    assert resumed.history == whole.history


@pytest.mark.slow
def test_held_out_tasks_keep_their_bins_when_a_run_resumes(tmp_path):
    def results(name, steps, bins):
        pool = md.data.class_sampler(x, np.arange(24) // 6, ways=2, shots=3, queries=3)
        benchmark = Benchmark("", learner, *[pool.replace(bins=jax.device_put(bins))] * 3)
        folder = Workdir(tmp_path / name, {})
        run(benchmark, Schedule(steps, 2, 2), folder, seed=0, validation_tasks=4, test_tasks=4)
        return json.loads(folder.results.read_bytes()) | {"seconds_per_step": 0}

    x, bins = np.random.default_rng(0).normal(size=(24, 2)).astype("f4"), np.arange(24) % 2
    part = md.bins(2, in_inner_loop=True)
    learner = md.learner(
        LEARNER.model, md.classification(2), regularizers=part, inner=md.InnerLoop(1, 5.0)
    )
    results("resumed", 2, bins)
    # Another machine may cluster the same pool differently.
    assert results("resumed", 4, 1 - bins) == results("unbroken", 4, bins)


def test_a_run_with_no_finite_validation_score_fails():
    with pytest.raises(md.DivergenceError, match="No validation score was finite"):
        md.train(LEARNER, [EPISODES], steps=2, validation=shifted(np.nan), **OPTIONS)


@pytest.mark.parametrize("source", [[EPISODES], Repeater(EPISODES.query.bins)], ids=["list", "own"])
def test_a_work_directory_costs_no_further_trace_of_the_step(source, tmp_path):
    traces = []

    def counting():
        def update(gradient, state, params=None):
            traces.append(1)
            return jax.tree.map(lambda leaf: -0.01 * leaf, gradient), state

        optimizer = optax.GradientTransformation(lambda _: (), update)
        return md.learner(md.models.mlp(()), md.regression(), optimizer=optimizer)

    md.train(learner := counting(), source, steps=4, **OPTIONS)
    plain = len(traces)
    md.train(learner, source, steps=4, workdir=tmp_path, **OPTIONS)
    assert 0 < plain == len(traces)
