"""Running averages, test-time switches, sites in NNX, and weights of 16 bits."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from helpers import KEY, adapted_scores, make_episodes, take

import metadeconf as md

EPISODES = md.Episodes(*(rows._replace(x=3 + 2 * rows.x) for rows in make_episodes()))
TASK = take(EPISODES, 0)


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1)(nn.BatchNorm(not train, momentum=0.8, name="norm")(x))


class NnxNormed(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(3, momentum=0.8, rngs=nnx.Rngs(0))
        self.out = nnx.Linear(3, 1, rngs=nnx.Rngs(0))

    def __call__(self, x, train):
        return self.out(self.norm(x, use_running_average=not train))


def exported(module, weights):
    """Returns the module's running mean and variance, and its outputs with them."""
    if isinstance(module, nn.Module):
        norm = weights["batch_stats"]["norm"]
        return (norm["mean"], norm["var"]), module.apply(weights, TASK.query.x, train=False)
    nnx.update(module := nnx.clone(module), weights)
    return (module.norm.mean[...], module.norm.var[...]), module(TASK.query.x, train=False)


def learner_of(module, at_test=None, variables=None, **options):
    model = md.models.from_flax(module, train=True, at_test=at_test, variables=variables)
    return md.learner(model, md.regression(), head=False, inner=md.InnerLoop(2), **options)


@pytest.mark.parametrize("build", [Normed, NnxNormed])
@pytest.mark.parametrize(
    "options",
    [{"at_test": {"train": False}}, {"running_averages": True, "transductive": True}],
    ids=["by the module's switch", "by the learner's"],
)
def test_the_exported_averages_are_the_support_sets_and_a_test_can_use_them(build, options):
    support = EPISODES.support
    mask = np.arange(4) < np.array([4, 3, 0])[:, None]
    padded = support._replace(x=np.where(mask[..., None], support.x, np.nan), mask=mask)
    module, episodes = build(), EPISODES._replace(support=padded)
    learner = learner_of(module, **options)
    state = md.train(learner, [episodes], key=KEY, steps=3)
    averages, outputs = exported(module, md.weights(learner, state))
    tasks = support.x[0], support.x[1, :3]
    expected = [np.mean([moment(x, 0) for x in tasks], 0) for moment in (np.mean, np.var)]
    np.testing.assert_allclose(averages, expected, 1e-5)
    np.testing.assert_allclose(adapted_scores(learner, state, TASK, steps=0), outputs, 1e-4)
    adapted = md.adapt(learner, state, TASK.support)
    outputs = exported(module, md.weights(learner, adapted))[1]
    np.testing.assert_allclose(md.predict(learner, adapted, TASK.query.x), outputs, 1e-4)
    assert np.abs(adapted_scores(learner_of(module), state, TASK) - outputs).max() > 0.01


def test_trained_averages_move_as_flax_moves_them():
    x = TASK.support.x
    variables = Normed().init(KEY, x, train=True)
    variables |= Normed().apply(variables, -x, train=True, mutable=["batch_stats"])[1]
    learner, one_task = learner_of(Normed(), variables=variables), take(EPISODES, slice(1))
    state, _ = md.meta_step(learner, md.init(learner, KEY, one_task), KEY, one_task)
    expected = Normed().apply(variables, x, train=True, mutable=["batch_stats"])[1]["batch_stats"]
    chex.assert_trees_all_close(md.weights(learner, state)["batch_stats"], expected, rtol=1e-5)


def test_each_inner_step_has_its_own_averages_and_a_state_serves_another_number(tmp_path):
    def learner_with(steps):
        model = md.models.mlp((4,), batch_norm=True)
        return md.learner(model, md.regression(), inner=md.InnerLoop(steps, 0.3))

    learner, one_task = learner_with(2), take(EPISODES, slice(1))
    first = md.init(learner, KEY, one_task)
    state, _ = md.meta_step(learner, first, KEY, one_task)
    for steps in (0, 1):
        ((mean, _),) = md.adapt(learner, first, TASK.support, steps=steps).moments
        np.testing.assert_allclose(state.averages["BatchNorm_0"].mean[steps], mean, 1e-4)
    md.save(tmp_path, state)
    for other in map(learner_with, (0, 3)):
        stepped, _ = md.meta_step(other, md.load(tmp_path, other), KEY, one_task)
        assert stepped.averages["BatchNorm_0"].updates == 2


def test_averages_that_cannot_be_kept_never_pass_for_real_ones():
    class Hidden(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.remat(Normed, static_argnums=2)(name="inner")(x, train)

    learner = learner_of(Hidden(), transductive=True)
    state = md.init(learner, KEY, EPISODES)
    assert np.isnan(md.weights(learner, state)["batch_stats"]["inner"]["norm"]["mean"]).all()
    with pytest.raises(md.InputError, match="under a transform"):
        adapted_scores(learner_of(Hidden(), transductive=True, running_averages=True), state, TASK)


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, train, scale=1.0):
        attention = nn.MultiHeadDotProductAttention(1, dropout_rate=0.5, deterministic=not train)
        return scale * attention(x[..., None])


class NnxDropping(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x, train, scale=1.0):
        return scale * self.dropout(x, deterministic=not train)


@pytest.mark.parametrize("build", [Dropping, NnxDropping])
@pytest.mark.parametrize(
    ("at_test", "is_random"), [({"train": True}, True), ({"scale": 2.0}, False), ({}, False)]
)
def test_dropout_stays_on_only_if_at_test_says_so(build, at_test, is_random):
    model = md.models.from_flax(build(), train=True, at_test=at_test)
    learner = md.learner(model, md.regression())
    adapted = md.adapt(learner, md.init(learner, KEY, EPISODES), TASK.support, steps=0)
    draws = [md.predict(learner, adapted, TASK.query.x, key=key) for key in jax.random.split(KEY)]
    assert (draws[0] != draws[1]).any() == is_random


class Switched(nn.Module):
    @nn.compact
    def __call__(self, x, train, sample=False, clip=False):
        x = nn.BatchNorm(not train)(x.clip(-9, 9) if clip else x)
        return nn.Dropout(0.5, deterministic=not sample)(x)


@pytest.mark.parametrize(("switch", "is_random"), [("sample", True), ("clip", False)])
def test_a_switch_of_any_name_does_only_what_it_controls(switch, is_random):
    def scores(at_test, key):
        model = md.models.from_flax(Switched(), train=True, sample=True, at_test=at_test)
        learner = md.learner(model, md.regression(), inner=md.InnerLoop(1))
        state = md.meta_step(learner, md.init(learner, KEY, EPISODES), KEY, EPISODES)[0]
        adapted = md.adapt(learner, state, TASK.support, steps=0)
        return md.predict(learner, adapted, TASK.query.x, key=jax.random.key(key))

    assert np.allclose(scores({switch: True}, 1), scores({"sample": False}, 2)) != is_random


def test_methods_act_at_the_sites_of_an_nnx_module():
    class Marked(nnx.Module):
        def __init__(self):
            self.first = md.models.Site()

        def __call__(self, x):
            return md.models.Site(name="second")(self.first(x) + 1)

    class Doubling(md.Regularizer):
        def at_site(self, params, site, values, context):
            return values * {"first": 2, "second": 3}.get(site, 1)

    learner = md.learner(Marked(), md.objective(optax.l2_loss), head=False, regularizers=Doubling())
    episodes = md.Episodes(*(rows._replace(y=rows.x) for rows in EPISODES))
    scores = adapted_scores(learner, md.init(learner, KEY, episodes), take(episodes, 0))
    np.testing.assert_allclose(scores, 3 * (2 * TASK.query.x + 1), 1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_small_steps_of_both_loops_add_up_in_weights_of_16_bits(dtype):
    def outcome(dtype):
        pair = lambda key, x: jnp.full((3, 1), 4, dtype), lambda kernel, x: x @ kernel
        options = {"inner": md.InnerLoop(1, 2e-6), "optimizer": optax.adam(5e-4)}
        learner = md.learner(pair, md.regression(), head=False, **options)
        state = md.train(learner, [EPISODES], key=KEY, steps=400)
        return md.weights(learner, md.adapt(learner, state, TASK.support, steps=400))

    narrow = outcome(dtype)
    assert narrow.dtype == dtype
    assert narrow.max() < 3.75
    np.testing.assert_allclose(narrow.astype(float), outcome(jnp.float32), atol=0.02)
