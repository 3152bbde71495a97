"""The outer parameters' public names, and optimizers for groups of them."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import KEY, build, loss_and_gradient, make_episodes

import metadeconf as md

EPISODES = make_episodes()


def test_names_follow_the_models_paths_and_the_parts_places():
    model = nnx.Dict(value=nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0)))
    pair = lambda key, x: nnx.state(model), lambda weights, x: x @ weights["value"]["kernel"][...]
    custom = type("Own", (md.Regularizer,), {"init": lambda *_: {"value": np.ones(2, "f")}})()
    _, state = build(EPISODES, md.query_dropout(0.1), custom, model=pair, backbone=md.meta_sgd())
    weights = {"model/value/kernel", "head/kernel", "head/bias"}
    expected = weights | {f"backbone/{name}" for name in weights} | {"regularizers/1/value"}
    assert set(md.parameters(state)) == expected


def test_the_names_serve_under_lora_and_for_not_adapted():
    model = nnx.Sequential(*(nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2)))
    inner = md.InnerLoop(1, not_adapted="model/layers/0", learn_rates=True)
    _, state = build(EPISODES, model=md.models.lora(model, whole="layers/1"), inner=inner)
    assert {name for name in md.parameters(state) if "model" in name} == {
        "model/layers/0/lora/down",
        "model/layers/0/lora/up",
        "model/layers/1/kernel",
        "rates/model/layers/1/kernel",
    }


def test_each_group_takes_its_own_optimizers_step():
    groups = {"model/Dense_0": None, "*/bias": optax.sgd(1.0), "*": optax.sgd(0.1)}
    learner, state = build(EPISODES, optimizer=md.optimizer_groups(groups))
    gradient = state.replace(params=loss_and_gradient(learner, state, EPISODES)[1])
    stepped = md.meta_step(learner, state, KEY, EPISODES)[0]
    before, slopes, after = map(md.parameters, (state, gradient, stepped))
    for name in before:
        rate = 0 if "Dense_0" in name else 1 if name.endswith("bias") else 0.1
        np.testing.assert_allclose(after[name], before[name] - rate * slopes[name], atol=1e-6)


def test_a_name_that_does_not_fit_is_refused():
    for groups, message in (
        ({"model/encoder": None, "*": optax.sgd(1)}, "group 'model/encoder'.*model/Dense_0"),
        ({"model": optax.sgd(1)}, "No group has head/bias"),
    ):
        with pytest.raises(md.InputError, match=message):
            build(EPISODES, optimizer=md.optimizer_groups(groups))
    _, state = build(EPISODES)
    with pytest.raises(md.InputError, match="no parameter 'head'"):
        md.with_parameters(state, {"head": 0})
    with pytest.raises(md.InputError, match=r"head/bias has shape \[1, 1\]"):
        md.with_parameters(state, {"head/bias": np.zeros(3)})


def test_a_loss_can_be_differentiated_in_one_named_parameter():
    learner, state = build(EPISODES)

    def loss(values):
        return md.meta_loss(learner, md.with_parameters(state, values), KEY, EPISODES)

    found = jax.grad(loss)({"head/kernel": md.parameters(state)["head/kernel"]})
    expected = loss_and_gradient(learner, state, EPISODES)[1]["weights"]["head"]["kernel"]
    np.testing.assert_allclose(found["head/kernel"], expected, atol=1e-6)
