"""Each hook, through a part written outside the package."""

import dataclasses

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, adapted_scores, head_of, make_episodes, take

import metadeconf as md
from metadeconf.base.parts import Backbone

EPISODES = make_episodes()


def build(*regularizers, **options):
    learner = md.learner(
        md.models.mlp((4,)),
        md.regression(),
        regularizers=regularizers,
        **{"inner": md.InnerLoop(2, 0.1), "optimizer": optax.sgd(1.0), **options},
    )
    return learner, md.init(learner, KEY, EPISODES)


def loss(built, episodes=EPISODES):
    return float(md.meta_loss(*built, KEY, episodes))


def test_rewrites_act_in_order_and_only_in_training():
    @dataclasses.dataclass(frozen=True)
    class Affine(md.Regularizer):
        scale: float
        shift: float

        def rewrite_task(self, key, task):
            return md.Episodes(
                *(rows._replace(y=self.scale * rows.y + self.shift) for rows in task)
            )

    class Rotate(md.Regularizer):
        def rewrite_batch(self, key, episodes, objective):
            return episodes._replace(support=take(episodes.support, np.array([1, 2, 0])))

    support, query = (rows._replace(y=2 * (rows.y + 1)) for rows in EPISODES)
    rewritten = md.Episodes(take(support, [1, 2, 0]), query)
    built = build(Affine(1, 1), Affine(2, 0), Rotate())
    assert loss(built) == pytest.approx(loss(build(), rewritten), rel=1e-5)
    assert md.evaluate(*built, EPISODES).mean == pytest.approx(loss(build()), rel=1e-5)


def test_an_inner_gradient_can_be_altered():
    class Halve(md.Regularizer):
        def inner_gradient(self, params, gradient, context):
            return optax.tree.scale(0.5, gradient)

    assert loss(build(Halve())) == pytest.approx(loss(build(inner=md.InnerLoop(2, 0.05))), rel=1e-5)


def test_own_parameters_and_penalties_reach_the_outer_optimizer():
    class Penalised(md.Regularizer):
        def init(self, key, layout):
            return jnp.full(layout.sites["features"], 3.0)

        def penalty(self, params, weights):
            return jnp.sum(params**2) / 2 + jnp.sum(weights["head"]["kernel"])

    built, plain = build(Penalised()), build()
    (stepped, info), (expected, plain_info) = (
        md.meta_step(*pair, KEY, EPISODES) for pair in (built, plain)
    )
    assert info.loss == pytest.approx(loss(built), rel=1e-5)
    assert info.loss == pytest.approx(plain_info.loss + 18 + head_of(plain[1])[0].sum())
    np.testing.assert_array_equal(stepped.params["parts"][1], np.zeros(4))
    np.testing.assert_allclose(head_of(stepped)[0], head_of(expected)[0] - 1, atol=1e-6)


def test_a_backbone_chooses_what_adapts():
    class HeadOnly(Backbone):
        def start(self, params, adaptable):
            return {name: adaptable[name] for name in ("head/kernel", "head/bias")}

    frozen_body = build(inner=md.InnerLoop(2, 0.0, head_learning_rate=0.1))
    chex.assert_trees_all_close(
        adapted_scores(*build(backbone=HeadOnly()), take(EPISODES, 0)),
        adapted_scores(*frozen_body, take(EPISODES, 0)),
        atol=1e-6,
    )


def regularizer_with(**attributes):
    return type("Faulty", (md.Regularizer,), attributes)()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"at_sites": lambda *_: None}, "did you mean the hook at_site"),
        ({"penalty": 0.5}, "field named as the hook penalty"),
        ({"at_site": lambda *_: None}, "faulty.at_site returned NoneType"),
        ({"inner_gradient": lambda *_: None}, "faulty.inner_gradient returned NoneType"),
        ({"row_loss": lambda *_: jnp.zeros((4, 1))}, r"row_loss returned shape \[4, 1\]"),
        ({"penalty": lambda *_: jnp.zeros(2)}, "return one number"),
        ({"task_penalty": lambda *_: None}, "task_penalty returned shape None"),
        ({"plan": lambda *_: 3}, "must return a pair"),
        ({"rewrite_task": lambda *_: None}, "rewrite_task must return"),
        ({"not_adapted": lambda *_: ["Dense_0"]}, "full names"),
        ({"not_adapted": lambda *_: "model/Dense_0"}, "must list"),
    ],
)
def test_a_faulty_hook_is_named(attributes, message):
    with pytest.raises(md.InputError, match=message):
        loss(build(regularizer_with(**attributes)))
