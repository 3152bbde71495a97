"""What must hold for every method."""

import inspect

import chex
import jax
import numpy as np
import optax
import pytest
from all_methods import METHODS
from helpers import KEY, adapted_scores, make_episodes, take

import metadeconf as md
from metadeconf.base.parts import Backbone
from metadeconf.base.weight_names import by_name, is_under

MODEL = md.models.mlp((6, 4), activation=jax.nn.tanh, first_bias_range=1.0)
TASKS, SUPPORT, QUERY = 3, 6, 5


def padded(episodes, real_tasks=range(TASKS)):
    """Adds two rows and a task of padding, and turns all but `real_tasks` into padding."""

    def pad(rows):
        count = rows.x.shape[1]
        mask = np.outer(np.isin(np.arange(TASKS + 1), real_tasks), np.arange(count + 2) < count)

        def fill(values):
            room = np.full((*mask.shape, *values.shape[2:]), np.nan if values.ndim > 2 else -7)
            room[mask] = values[list(real_tasks)].reshape(-1, *values.shape[2:])
            return room.astype(values.dtype)

        return md.Rows(fill(rows.x), fill(rows.y), mask)

    return md.Episodes(*map(pad, episodes))


class Setup:
    def __init__(self, case):
        self.case, self.traces = case, 0
        self.episodes = make_episodes(tasks=TASKS, support=SUPPORT, query=QUERY, ways=case.ways)
        self.model = MODEL
        if case.pretrained:
            x, y = (side.reshape(-1, *side.shape[2:]) for side in self.episodes.support[:2])
            self.model = md.pretrain(MODEL, KEY, x, y, steps=3)
        self.learner = self.build()
        self.state = md.init(self.learner, KEY, self.episodes)

        @jax.jit
        def step(state, key, episodes):
            self.traces += 1
            return md.meta_step(self.learner, state, key, episodes)

        self.step = step

    def build(self, **options):
        case = self.case
        return md.learner(
            self.model,
            md.classification(case.ways) if case.ways else md.regression(),
            backbone=case.backbone,
            regularizers=case.regularizers,
            # At rate 1, a step's change is the meta-gradient.
            optimizer=optax.sgd(1.0),
            inner=case.inner or md.InnerLoop(2, 0.1),
            **options,
        )

    def outcome(self, episodes):
        state, info = self.step(self.state, KEY, episodes)
        return info.loss, state.params


QUICK = ("maml", "ridge", "query_dropout", "bins")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in METHODS
    ],
)
def method(request):
    return Setup(METHODS[request.param])


def test_every_exported_method_is_listed():
    factories = {
        name
        for name, value in vars(md).items()
        if inspect.isfunction(value)
        and value.__annotations__.get("return") in (Backbone, md.Regularizer)
    }
    assert len(factories) > 20
    assert factories <= {name.split()[0] for name in METHODS}


def test_every_meta_learned_leaf_moves_by_a_finite_step_and_constants_do_not(method):
    state, info = method.step(method.state, KEY, padded(method.episodes))
    chex.assert_tree_all_finite((state.params, info))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, method.state)
    chex.assert_trees_all_equal(state.constants, method.state.constants)
    before = by_name(method.state.params)
    still = [name for name, leaf in by_name(state.params).items() if (leaf == before[name]).all()]
    assert before
    assert still == []


def test_only_the_methods_own_choice_of_weights_adapts(method):
    adapted = md.adapt(method.learner, method.state, take(method.episodes.support, 0))
    first, backbone_params = method.state.params["weights"], method.state.params["parts"][0]
    chex.assert_trees_all_equal(adapted.params, method.state.params)
    used = by_name(method.learner.backbone.merge(backbone_params, first, adapted.fast)[1])
    for name, weight in by_name(first).items():
        assert (used[name] == weight).all() == is_under(name, method.case.not_adapted), name


def test_a_padded_batch_equals_its_unpadded_tasks_run_in_turn(method):
    in_turn = method.build(tasks_at_once=1)
    state, info = md.meta_step(in_turn, method.state, KEY, method.episodes)
    together = method.outcome(padded(method.episodes))
    chex.assert_trees_all_close(together, (info.loss, state.params), rtol=1e-4, atol=2e-5)


def test_a_batch_is_the_mean_of_its_tasks_alone_unless_the_method_pairs_them(method):
    alone = [method.outcome(padded(method.episodes, [task])) for task in range(TASKS)]
    mean = jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *alone)
    together = method.outcome(padded(method.episodes))
    if method.case.penalises_batch:
        assert together[0] > mean[0] + 1e-4
    elif method.case.pairs_tasks:
        assert abs(together[0] - mean[0]) > 1e-4
    else:
        chex.assert_trees_all_close(together, mean, rtol=1e-4, atol=2e-5)


def test_a_run_is_traced_once(method):
    # JAX's caches may have been cleared since an earlier test, so the first step may trace again.
    state, traces = method.state, []
    for key in jax.random.split(KEY, 3):
        state, _ = method.step(state, key, padded(method.episodes))
        traces.append(method.traces)
    assert 0 < traces[0] == traces[-1]
    assert state.step == 3


def test_there_is_no_noise_at_test_time_unless_the_method_calls_for_it(method):
    learner, (support, query) = method.learner, take(method.episodes, 0)
    first, second = (
        md.predict(learner, md.adapt(learner, method.state, support, key=key), query.x, key=key)
        for key in jax.random.split(KEY)
    )
    chex.assert_shape(first, (QUERY, method.case.ways or 1))
    chex.assert_tree_all_finite(first)
    assert (first != second).any() == method.case.random_at_test


def test_a_saved_state_predicts_the_same(method, tmp_path):
    state, _ = method.step(method.state, KEY, padded(method.episodes))
    md.save(tmp_path / "state", state)
    loaded, task = md.load(tmp_path / "state", method.learner), take(method.episodes, 0)
    np.testing.assert_array_equal(
        adapted_scores(method.learner, loaded, task), adapted_scores(method.learner, state, task)
    )
