"""Learners are equal, and share their programs, only if they must behave alike."""

import itertools

import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from helpers import KEY, make_episodes

import metadeconf as md

CHANGES = [
    lambda: {},
    lambda: {"model": md.models.mlp((5,))},
    lambda: {"model": md.models.mlp((4,), activation=jnp.tanh)},
    lambda: {"model": md.models.frozen(md.models.mlp((4,)))},
    lambda: {"objective": md.regression("r2")},
    lambda: {"objective": md.objective(optax.huber_loss)},
    lambda: {"backbone": md.anil()},
    lambda: {"regularizers": md.query_dropout(0.1)},
    lambda: {"regularizers": md.query_dropout(0.2)},
    lambda: {"optimizer": optax.adam(1e-2)},
    lambda: {"optimizer": optax.adam(1e-2, b1=0.5)},
    lambda: {"optimizer": optax.adam(optax.cosine_decay_schedule(1e-2, 10))},
    lambda: {"optimizer": optax.adam(optax.cosine_decay_schedule(1e-2, 20))},
    lambda: {"inner": md.InnerLoop(step_weights=md.annealed_weights(10))},
    lambda: {"inner": md.InnerLoop(step_weights=md.annealed_weights(20))},
    lambda: {"compute_dtype": jnp.bfloat16},
    lambda: {"transductive": True},
]
SCALE = 1.0


def built(**changes):
    return md.learner(**{"model": md.models.mlp((4,)), "objective": md.regression()} | changes)


def test_the_same_settings_are_equal_and_all_others_differ():
    for change in CHANGES:
        assert len({built(**change()), built(**change())}) == 1, change()
    for first, second in itertools.combinations([built(**change()) for change in CHANGES], 2):
        assert first != second


class Scaled(nn.Module):
    def __call__(self, x):
        return SCALE * x


@pytest.mark.parametrize("kind", [Scaled, nn.remat(Scaled)])
def test_a_users_model_is_traced_again_after_a_global_has_changed(kind):
    global SCALE
    episodes, losses = make_episodes(), set()
    for SCALE in (1.0, 2.0):  # noqa: B007
        learner = built(model=kind(), inner=md.InnerLoop(0))
        losses.add(float(md.meta_loss(learner, md.init(learner, KEY, episodes), KEY, episodes)))
    assert len(losses) == 2
