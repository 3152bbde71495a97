"""Wide dense layers adapt without a copy of their kernels, and nothing else changes."""

import dataclasses
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from helpers import KEY, in_float64, loss_and_gradient, make_episodes

import metadeconf as md
from metadeconf._engine import inner_loop
from metadeconf._engine.speed import low_rank

WIDE = 16
MLP = md.models.mlp((WIDE, WIDE), activation=jnp.tanh, first_bias_range=1.0)
NORMALISED = md.models.mlp((WIDE, WIDE), activation=jnp.tanh, batch_norm=True)
BOTH = {"model/Dense_0/kernel", "model/Dense_1/kernel"}


class Tied(nn.Module):
    """Only the last kernel serves one call and nothing else."""

    @nn.compact
    def __call__(self, x):
        twice, read = nn.Dense(WIDE, name="twice"), nn.Dense(WIDE, name="read")
        x = read(jnp.tanh(twice(jnp.tanh(twice(x)))))
        return nn.Dense(WIDE, name="last")(jnp.tanh(x @ read.variables["params"]["kernel"].T))


class Hidden(nn.Module):
    """One layer runs under vmap, and another shares its name with one of a fixed inner module."""

    @nn.compact
    def __call__(self, x):
        shared = {"variable_axes": {"params": None}, "split_rngs": {"params": False}}
        x = nn.vmap(nn.Dense, **shared)(WIDE, name="mapped")(jnp.stack([x, x**2])).sum(0)
        fixed = md.models.mlp((WIDE,)).clone(parent=None)
        weights = {"Dense_0": {"kernel": jnp.eye(WIDE), "bias": jnp.zeros(WIDE)}}
        return nn.Dense(WIDE, name="Dense_0")(fixed.apply({"params": weights}, x))


class InNnx(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(WIDE, WIDE, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.tanh(self.layer(x))


class InputNoise(md.Regularizer):
    def at_site(self, params, site, values, context):
        return values + jax.random.normal(context.key, values.shape) if site == "input" else values


def loop(**options):
    return {"inner": md.InnerLoop(2, 0.1, **options)}


CASES = {
    "plain": (NORMALISED, {}, BOTH),
    "first order": (MLP, loop(first_order=True), BOTH),
    "rates, multi-step loss and remat": (
        MLP,
        loop(learn_rates=True, step_weights=(0.3, 0.7), remat=True),
        BOTH,
    ),
    "regularizers": (
        NORMALISED,
        {"regularizers": (md.query_dropout(0.3), md.bins(2, label_range=(0, 1)), md.metamix())},
        BOTH,
    ),
    "held back": (MLP, loop(not_adapted="Dense_0"), {"model/Dense_1/kernel"}),
    "tied kernels": (Tied(), {}, {"model/last/kernel"}),
    "mapped and namesake layers": (Hidden(), {}, set()),
    "nnx": (InNnx(), {}, {"model/layer/kernel"}),
    "meta_dropout": (MLP, {"regularizers": md.meta_dropout(1)}, BOTH),
    "t_net": (MLP, {"backbone": md.t_net()}, BOTH),
    "clip": (MLP, loop(clip=0.1), set()),
    "inner optimizer": (MLP, {"inner": md.InnerLoop(2, optimizer=optax.adam(0.1))}, set()),
    "meta_sgd": (MLP, {"backbone": md.meta_sgd()}, set()),
    "dropgrad": (MLP, {"regularizers": md.dropgrad(0.3)}, set()),
    "too many steps": (MLP, {"inner": md.InnerLoop(3, 0.1)}, {"model/Dense_0/kernel"}),
    "dropout on the inputs of donors": (
        MLP,
        {"regularizers": (md.query_dropout(0.3, sites="input"), md.metamix())},
        BOTH,
    ),
    "inputs that change with each step": (MLP, {"regularizers": InputNoise()}, BOTH),
}


QUICK = ("plain", "nnx", "clip")


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        pytest.param(*case, id=name, marks=() if name in QUICK else pytest.mark.slow)
        for name, case in CASES.items()
    ],
)
def test_it_applies_where_stated_and_gives_the_plain_meta_gradient(
    model, options, expected, float64, monkeypatch
):
    episodes = make_episodes(tasks=2, row=(WIDE,), dtype="f8")
    mask = np.arange(4) < [[4], [3]]
    episodes = episodes._replace(support=episodes.support._replace(mask=mask))
    learner = md.learner(model, md.regression(), **loop() | options)
    state, chosen = in_float64(md.init(learner, KEY, episodes)), set()

    def spy(*arguments):
        changes = low_rank.empty_changes(*arguments)
        chosen.update(name.removesuffix("/value") for name in changes)
        return changes

    with mock.patch.object(inner_loop, "empty_changes", spy):
        jax.eval_shape(lambda: md.meta_loss(learner, state, KEY, episodes))
    assert chosen == expected
    if expected:
        found = loss_and_gradient(learner, state, episodes)
        monkeypatch.setattr(inner_loop, "empty_changes", lambda *arguments: {})
        plain = loss_and_gradient(dataclasses.replace(learner), state, episodes)
        chex.assert_trees_all_close(found, plain, rtol=1e-8, atol=1e-10)
