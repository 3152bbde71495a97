"""No setting or fast path bypasses a hook, and the hooks are told what they need."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, adapted_scores, build, make_episodes, take

import metadeconf as md

EPISODES = make_episodes(tasks=2, row=(8,))
TASK = take(EPISODES, 0)


def total(tree):
    return sum(jnp.sum(jnp.square(leaf)) for leaf in jax.tree.leaves(tree))


def scaled(tree, factor):
    return jax.tree.map(lambda leaf: (leaf * factor).astype(leaf.dtype), tree)


# Each hook does nothing at a strength of 0, and is the only user of that strength.
SHARED = {
    "at_weights": lambda by, weights, context: scaled(weights, 1 + by),
    "at_site": lambda by, site, values, context: values + by * (site == "layer1"),
    "at_linear": lambda by, layer, context: layer.outputs + by * (layer.name == "model/Dense_0"),
    "row_loss": lambda by, output, rows, context: (
        by * total(output.scores) * (context.role == "support")
    ),
}
OF_BACKBONES = {
    "start": lambda by, adaptable: scaled(adaptable, 1 + by),
    "rates": lambda by, rates: {name: rate * (1 + by) for name, rate in rates.items()},
    "inner_penalty": lambda by, start, fast: by * total(fast),
    "inner_update": lambda by, step, state, context: (scaled(step.moved, 1 + by), state),
}
OF_REGULARIZERS = {
    "inner_gradient": lambda by, gradient, context: jax.tree.map(lambda g: g + by, gradient),
    "task_penalty": lambda by, support, before, after: by * total(after()),
    "batch_penalty": lambda by, initial_losses: by * total(initial_losses()[0]),
    "penalty": lambda by, weights: by * total(weights),
}
SETTINGS = {
    "default": {},
    "step_weights": {"inner": md.InnerLoop(2, 0.1, step_weights=(0.5, 0.5))},
    "only the head adapts": {"inner": md.InnerLoop(2, 0.1, not_adapted="*", step_weights=(1, 1))},
    "optimizer": {"inner": md.InnerLoop(2, optimizer=optax.sgd(0.1, 0.5))},
    "remat, rates, clip": {"inner": md.InnerLoop(2, 0.1, remat=True, learn_rates=True, clip=9.0)},
    "one task in bfloat16": {"tasks_at_once": 1, "compute_dtype": jnp.bfloat16},
    "lora": {"model": md.models.lora(md.models.mlp((6, 4)), 2)},
}


def part_with(base, hooks):
    """Returns a part with these hooks, whose parameters are a strength for each."""

    def bound(name):
        return lambda self, params, *given: hooks[name](params[name], *given)

    def init(self, key, layout):
        return dict.fromkeys(hooks, jnp.zeros(()))

    return type("Probe", (base,), {name: bound(name) for name in hooks} | {"init": init})()


def gradient_by_name(learner, state):
    def loss(params):
        return md.meta_loss(learner, state.replace(params=params), KEY, EPISODES)

    return md.parameters(state.replace(params=jax.jit(jax.grad(loss))(state.params)))


def gradient_with_every_hook(**settings):
    backbone = part_with(md.Backbone, SHARED | OF_BACKBONES)
    regularizer = part_with(md.Regularizer, SHARED | OF_REGULARIZERS)
    return gradient_by_name(*build(EPISODES, regularizer, backbone=backbone, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_every_hook_reaches_the_outer_loss(setting):
    gradient = gradient_with_every_hook(**SETTINGS[setting])
    strengths = {name: value for name, value in gradient.items() if value.ndim == 0}
    assert len(strengths) == 16
    assert [name for name, value in strengths.items() if not abs(value) > 1e-6] == []


@pytest.fixture(scope="module")
def plain_gradient():
    """The gradient without fast paths. At a strength of 0, no hook changes another's entry."""
    return gradient_with_every_hook(inner=md.InnerLoop(2, 0.1, clip=1e9))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SHARED, *OF_BACKBONES, *OF_REGULARIZERS])
def test_a_hook_alone_gives_the_same_on_the_fast_paths(name, plain_gradient):
    """Alone, a hook meets the low-rank path of a wide layer, which `clip` turns off."""
    hook = {name: (SHARED | OF_BACKBONES | OF_REGULARIZERS)[name]}
    parts = {"backbone": part_with(md.Backbone, hook)} if name not in OF_REGULARIZERS else {}
    regularizers = [] if parts else [part_with(md.Regularizer, hook)]
    fast = gradient_by_name(*build(EPISODES, *regularizers, **parts))
    plain = {weight: plain_gradient[weight] for weight in fast}
    chex.assert_trees_all_close(fast, plain, rtol=1e-3, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class Proximal(md.Backbone):
    def outer_loss(self, start, fast, support_loss, score_query):
        loss, metric = score_query(fast)
        return loss + total(optax.tree.sub(fast, start)) + support_loss(fast), metric


def test_step_weights_weigh_the_backbones_own_outer_loss():
    def loss(steps, weights=None):
        inner = md.InnerLoop(steps, 0.1, step_weights=weights)
        return md.meta_loss(*build(EPISODES, backbone=Proximal(), inner=inner), KEY, EPISODES)

    np.testing.assert_allclose(loss(2, (0.3, 0.7)), 0.3 * loss(1) + 0.7 * loss(2), 1e-5)


def one_number(backbone, inner, steps=None):
    """Adapts a model that has one weight, and predicts it, to labels of 1."""
    rows = md.Rows(np.ones((1, 2, 1), "f"), np.ones((1, 2, 1), "f"))
    model, episodes = (lambda key, x: jnp.zeros(()), lambda w, x: w * x), md.Episodes(rows, rows)
    learner = md.learner(model, md.regression(), head=False, backbone=backbone, inner=inner)
    state = md.init(learner, KEY, episodes)
    predicted = adapted_scores(learner, state, take(episodes, 0), steps=steps)[0, 0]
    return predicted, md.meta_loss(learner, state, KEY, episodes)


def test_row_loss_gets_the_merged_params():
    class Latent(md.Backbone):
        def start(self, params, adaptable):
            return {"z": jnp.zeros(())}

        def merge(self, params, weights, fast):
            return fast["z"], weights | {"model": fast["z"]}

        def row_loss(self, z, output, rows, context):
            return 10 * z**2

    np.testing.assert_allclose(one_number(Latent(), md.InnerLoop(60, 0.02))[0], 1 / 11, 1e-4)


def test_inner_penalty_works_with_its_params_and_without():
    class Learned(md.Backbone):
        def init(self, key, layout):
            return jnp.array(3.0)

        def inner_penalty(self, params, start, fast):
            return params * total(fast)

    class Fixed(md.Backbone):
        def inner_penalty(self, start, fast, weight=3):
            return weight * total(fast)

    for backbone in (Learned(), Fixed()):
        np.testing.assert_allclose(one_number(backbone, md.InnerLoop(40, 0.1))[0], 1 / 4, 1e-4)


def test_passes_are_told_the_steps_taken_before_them():
    class Clock(md.Backbone):
        def at_weights(self, params, weights, context):
            return weights | {"model": weights["model"] + 10 * context.step}

    weight = 0.0
    for step in range(3):
        weight -= 0.1 * 2 * (weight + 10 * step - 1)
        predicted, loss = one_number(Clock(), md.InnerLoop(step + 1, 0.1))
        np.testing.assert_allclose(
            [predicted, loss], [weight + 10 * (step + 1), (predicted - 1) ** 2], 1e-5
        )


def test_an_update_with_its_own_state_matches_optax():
    class Momentum(md.Backbone):
        def inner_state(self, params, start):
            return optax.tree.zeros_like(start)

        def inner_update(self, params, step, velocity, context):
            velocity = optax.tree.add_scale(step.gradient, 0.5, velocity)
            return optax.tree.add_scale(step.fast, -0.1, velocity), velocity

    custom = build(EPISODES, backbone=Momentum(), inner=md.InnerLoop(3))
    stock = build(EPISODES, inner=md.InnerLoop(3, optimizer=optax.sgd(0.1, 0.5)))
    chex.assert_trees_all_close(gradient_by_name(*custom), gradient_by_name(*stock), atol=1e-5)


def test_a_head_whose_rows_read_each_other_can_leave_out_the_padding():
    class Centred(md.Head):
        def apply(self, weights, features, context):
            return (features - md.masked_mean(features, context.mask))[:, None, :1]

    learner, state = build(EPISODES, type("Part", (md.Regularizer,), {"head": Centred()})())
    query = EPISODES.query
    padded = query._replace(mask=np.tile(np.arange(5) < 3, (2, 1)))
    cut = jax.tree.map(lambda leaf: leaf[:, :3], query)
    losses = (md.meta_loss(learner, state, KEY, EPISODES._replace(query=q)) for q in (padded, cut))
    np.testing.assert_allclose(*losses, 1e-5)


def test_a_closed_form_may_have_any_objective_and_labels():
    class MeanAndSpread(md.Head):
        def apply(self, weights, features, context):
            return jnp.broadcast_to(weights, (len(features), 1, 2))

    class Process(md.ClosedForm):
        head = MeanAndSpread()

        def solve(self, params, features, support):
            return {"head": jnp.array([md.masked_mean(support.y["value"], support.mask), 2])}

    def loss(scores, y):
        return -jax.scipy.stats.norm.logpdf(y["value"], scores[:, 0], scores[:, 1])

    episodes = md.Episodes(*(rows._replace(y={"value": rows.y[..., 0]}) for rows in EPISODES))
    learner = md.learner(md.models.mlp(()), md.objective(loss), backbone=Process())
    found = md.meta_loss(learner, md.init(learner, KEY, episodes), KEY, episodes)
    misses = EPISODES.query.y - EPISODES.support.y.mean(1, keepdims=True)
    np.testing.assert_allclose(found, (misses**2 / 8).mean() + np.log(8 * np.pi) / 2, 1e-5)


def test_weights_that_merge_derives_from_the_head_are_not_bypassed():
    class Derived(md.Backbone):
        def start(self, params, adaptable):
            return {name: adaptable[name] for name in self.names}

        def merge(self, params, weights, fast):
            _, weights = super().merge(params, weights, fast)
            return params, weights | {
                "model": scaled(weights["model"], 1 + total(fast["head/bias"]))
            }

    def scores(*names):
        # With a second fast weight of rate 0, the body cannot be taken for fixed.
        rates = lambda self, params, rates: {name: 0.1 * ("head" in name) for name in rates}  # noqa: E731
        backbone = type("Part", (Derived,), {"names": names, "rates": rates})()
        return adapted_scores(*build(EPISODES, backbone=backbone), TASK)

    np.testing.assert_allclose(scores("head/bias"), scores("head/bias", "model/Dense_0/bias"), 1e-5)
