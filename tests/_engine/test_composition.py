"""Which parts go together, on bundled models and on a user's own."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from helpers import KEY, adapted_scores, build, make_episodes, take

import metadeconf as md
from metadeconf.base.weight_names import by_name


class OwnLinen(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(3, (3, 3), use_bias=False, name="conv")(images)
        x = jnp.tanh(nn.BatchNorm(use_running_average=False)(x))
        return jnp.tanh(nn.Dense(6, name="dense")(x.mean((1, 2))))


class OwnNnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(1, 3, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dense = nnx.Linear(3, 6, rngs=rngs)

    def __call__(self, images):
        x = jnp.tanh(self.norm(self.conv(images)))
        return jnp.tanh(self.dense(x.mean((1, 2))[:, : self.dense.in_features]))


MODELS = {
    "mlp": lambda: md.models.mlp((6, 6)),
    "convnet": lambda: md.models.convnet(4, blocks=2),
    "linen": OwnLinen,
    "nnx": OwnNnx,
}
PAIR = (lambda key, x: jnp.eye(3), lambda weights, x: x @ weights)


def assert_all_learns(learner, state, episodes):
    stepped, info = md.meta_step(learner, state, KEY, episodes)
    chex.assert_tree_all_finite((stepped.params, info))
    before = by_name(state.params)
    assert [n for n, leaf in by_name(stepped.params).items() if (leaf == before[n]).all()] == []


# Each backbone meets each objective, and both a bundled model and a user's.
@pytest.mark.parametrize(
    ("backbone", "model", "ways"),
    [
        (md.maml, "convnet", 3),
        (md.maml, "nnx", None),
        (md.anil, "mlp", None),
        (md.anil, "linen", 3),
        (md.meta_sgd, "mlp", 3),
        (md.meta_sgd, "linen", None),
        (md.t_net, "convnet", None),
        (md.t_net, "nnx", 3),
    ],
)
@pytest.mark.slow
def test_dropout_bins_and_metamix_compose_with_the_papers_backbones(backbone, model, ways):
    episodes = make_episodes(row=(4, 4, 1), ways=ways, bins=2)
    parts = md.metamix(), md.query_dropout(0.1), md.bins(2)
    inner = md.InnerLoop(2, 0.1, step_weights=md.annealed_weights(10))
    built = build(
        episodes, *parts, model=MODELS[model](), ways=ways, backbone=backbone(), inner=inner
    )
    assert_all_learns(*built, episodes)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linen", "nnx"])
def test_methods_on_linear_layers_reach_a_users_model(model):
    episodes = make_episodes(row=(4, 4, 1))
    parts = md.meta_dropout(2), md.mr_weights(), md.mr_activations()
    learner, state = build(episodes, *parts, model=MODELS[model](), backbone=md.t_net())
    assert list(state.params["parts"][0]) == ["head", "model/conv", "model/dense"]
    assert_all_learns(learner, state, episodes)


@pytest.mark.parametrize("model", ["linen", "nnx"])
def test_a_layers_twin_runs_the_same_operation_without_the_bias(model):
    class Doubled(md.Regularizer):
        def init(self, key, layout):
            return {n: 2 * w for n, w in by_name(layout.weights).items() if "kernel" in n}

        def at_linear(self, params, layer, context):
            (kernel,) = (params[name] for name in params if name.startswith(layer.name))
            return layer.with_kernel(kernel) / 2

    episodes = make_episodes(row=(4, 4, 1))
    options = {"model": MODELS[model](), "inner": md.InnerLoop(0)}
    learner, state = build(episodes, Doubled(), **options)
    shifted = jax.tree.map(lambda w: w + (w.shape == (6,)), state.params["weights"])
    state = state.replace(params=state.params | {"weights": shifted})
    np.testing.assert_allclose(
        adapted_scores(learner, state, take(episodes, 0)),
        adapted_scores(*build(episodes, **options), take(episodes, 0)),
        atol=1e-5,
    )


def test_a_frozen_model_changes_in_neither_loop():
    episodes = make_episodes(row=(4, 4, 1))
    learner, state = build(episodes, model=md.models.frozen(OwnNnx()))
    assert list(by_name(state.params)) == ["weights/head/bias", "weights/head/kernel"]
    (in_test_mode := OwnNnx()).eval()
    anil = build(episodes, model=in_test_mode, backbone=md.anil())
    task = take(episodes, 0)
    np.testing.assert_allclose(
        adapted_scores(learner, state, task), adapted_scores(*anil, task), atol=1e-6
    )


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ([md.bins(2)], {"backbone": md.ridge()}, "ridge and bins each bring a head"),
        ([md.bins(2), md.ifsl(2)], {}, "bins and ifsl each bring a head"),
        ([md.query_dropout(0.1)], {"backbone": md.reptile()}, "outer loss on the query set"),
        ([md.bins(2)], {"backbone": md.reptile()}, "bins needs an outer loss"),
        ([md.metamix()], {"backbone": md.reptile()}, "metamix needs an outer loss"),
        ([md.dropgrad()], {"backbone": md.ridge()}, "ridge solves for its head"),
        ([md.taml()], {"backbone": md.ridge()}, "taml needs gradient steps"),
        ([md.meta_dropout()], {"backbone": md.imaml()}, "passes through the inner steps"),
        ([md.meta_dropout()], {"inner": md.InnerLoop(first_order=True)}, "leave one of them"),
        ([], {"backbone": md.protonet()}, "regression has no classes"),
        ([md.channel_shuffle()], {}, "regression has none"),
        ([md.label_shuffle()], {}, "use label_shift"),
        ([md.label_shift()], {"ways": 2}, "use label_shuffle"),
        ([md.taml(measure="entropy")], {}, "no class entropy"),
        ([md.ifsl(class_wise=True)], {}, "md.pretrain"),
        ([], {"backbone": md.imaml(), "inner": md.InnerLoop(1, step_weights=[1])}, "step_weights"),
        ([], {"backbone": md.imaml(), "inner": md.InnerLoop(first_order=True)}, "first_order"),
        ([], {"backbone": md.imaml(), "inner": md.InnerLoop(0)}, "there are none"),
        ([], {"backbone": md.reptile(), "inner": md.InnerLoop(learn_rates=True)}, "learn_rates"),
        ([], {"backbone": md.reptile(), "inner": md.InnerLoop(not_adapted="a")}, "not_adapted"),
        ([], {"backbone": md.meta_sgd(), "inner": md.InnerLoop(learn_rates=True)}, "already"),
        ([], {"backbone": md.ridge(), "inner": md.InnerLoop(optimizer=optax.sgd(1))}, "optimizer"),
    ],
)
def test_a_senseless_combination_is_refused_when_the_learner_is_built(parts, options, message):
    options = dict(options)
    objective = md.classification(options.pop("ways")) if "ways" in options else md.regression()
    with pytest.raises(md.InputError, match=message):
        md.learner(md.models.mlp((4,)), objective, regularizers=parts, **options)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ([], {"backbone": md.t_net(), "model": PAIR}, "shows none"),
        ([md.meta_dropout()], {"model": PAIR}, "shows none"),
        ([md.mr_weights(encoder_layers=3)], {}, "has 2 linear layers"),
        ([md.ifsl(3)], {}, "divides 4"),
        ([md.metamix(sites="layer9")], {}, "choose from input, layer1, features"),
        ([], {"backbone": md.cavia(site="layer9")}, "choose from input"),
        ([], {"inner": md.InnerLoop(not_adapted="encoder")}, "has Dense_0, Dense_1"),
    ],
)
def test_a_method_that_does_not_fit_the_model_is_refused_by_init(parts, options, message):
    with pytest.raises(md.InputError, match=message):
        build(make_episodes(), *parts, **options)
