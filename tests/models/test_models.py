"""The bundled networks' shapes, and users' own models."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from helpers import KEY, adapted_scores, head_of, make_episodes, take, with_head

import metadeconf as md

EPISODES = make_episodes()
TASK = take(EPISODES, 0)


def site_shapes(model, row):
    found = {}

    class Peek(md.Regularizer):
        def init(self, key, layout):
            found.update(layout.sites)

    learner = md.learner(model, md.regression(), regularizers=Peek())
    jax.eval_shape(lambda: md.init(learner, KEY, make_episodes(tasks=1, row=row)))
    return found


@pytest.mark.parametrize(
    ("filters", "downsample", "row", "sides", "features"),
    [
        (64, "stride", (28, 28, 1), (14, 7, 4), 256),
        (64, "pool", (28, 28, 1), (14, 7, 3), 64),
        (64, "none", (28, 28, 1), (28, 28, 28), 64),
        (32, "pool", (84, 84, 3), (42, 21, 10), 800),
    ],
)
def test_convnets_have_the_published_shapes(filters, downsample, row, sides, features):
    blocks = {f"block{index}": (side, side, filters) for index, side in enumerate(sides, 1)}
    found = site_shapes(md.models.convnet(filters, downsample=downsample), row)
    assert found == {"input": row, **blocks, "features": (features,)}


def test_the_deep_network_has_the_published_shapes():
    assert site_shapes(md.models.encoder_decoder(), (28, 28, 1)) == {
        "input": (28, 28, 1),
        "encoder1": (14, 14, 32),
        "encoder2": (3, 3, 48),
        "encoder3": (2, 2, 64),
        "code": (14, 14, 1),
        **{f"decoder/block{index}": (14, 14, 64) for index in (1, 2, 3)},
        "features": (64,),
    }


def test_the_deep_network_for_small_images_keeps_its_maps():
    found = site_shapes(md.models.encoder_decoder(8, pool=False, downsample="stride"), (28, 28, 1))
    sides = [shape[0] for site, shape in found.items() if site != "features"]
    assert sides == [28, 14, 7, 4, 14, 7, 4, 2]
    assert found["features"] == (8,)  # The fourth block leaves one place.


def test_a_bundled_network_matches_stock_flax():
    model, episodes = md.models.convnet(4, blocks=2), make_episodes(row=(6, 6, 1))
    learner = md.learner(model, md.regression(), transductive=True)
    state, task = md.init(learner, KEY, episodes), take(episodes, 0)
    state = state.replace(params=jax.tree.map(lambda leaf: leaf + 0.1, state.params))
    variables = {"params": state.params["weights"]["model"]}
    features, _ = model.apply(variables, task.query.x, mutable="batch_stats")
    kernel, bias = head_of(state)
    found = adapted_scores(learner, state, task, steps=0)
    np.testing.assert_allclose(found, features @ kernel + bias, atol=1e-4)


class Linen(nn.Module):
    """Tied and unused weights, a constant, and layers that need care."""

    widths: list

    def setup(self):
        self.first, self.tied = nn.Dense(self.widths[0]), nn.Dense(self.widths[0])
        self.norm, self.dropout = nn.BatchNorm(), nn.Dropout(0.5)
        self.unused = self.param("unused", nn.initializers.ones, (2,))
        self.offset = self.variable("constants", "offset", lambda: jnp.arange(self.widths[0]) / 9)

    def __call__(self, x, train):
        x = self.norm(self.first(x), use_running_average=not train) + self.offset.value
        return self.dropout(self.tied(nn.tanh(self.tied(x))), deterministic=not train)


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.Sequential(
            nnx.Linear(3, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.tanh
        )
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.layers(x))


@pytest.mark.parametrize("make", [lambda: md.models.from_flax(Linen([6]), train=True), Nnx])
@pytest.mark.slow
def test_a_users_module_trains_and_its_layers_behave(make, tmp_path):
    learner = md.learner(make(), md.regression(), transductive=True)
    state = first = md.init(learner, KEY, EPISODES)
    losses = []
    for _ in range(20):
        state, info = md.meta_step(learner, state, KEY, EPISODES)
        losses.append(info.loss)
    assert losses[-1] < losses[0]
    chex.assert_trees_all_equal(state.constants, first.constants)

    # Its own dropout is random in training only.
    other_key = jax.random.key(1)
    assert md.meta_step(learner, first, other_key, EPISODES)[1].loss != losses[0]
    scores = adapted_scores(learner, state, TASK)
    adapted = md.adapt(learner, state, TASK.support, key=other_key)
    np.testing.assert_array_equal(md.predict(learner, adapted, TASK.query.x, key=other_key), scores)

    # Its own batch norm sees the mask.
    padded = np.vstack([TASK.query.x, np.full((2, 3), 99, "f4")])
    masked = md.predict(learner, adapted, padded, mask=np.arange(7) < 5)
    np.testing.assert_allclose(masked[:5], scores, atol=1e-5)

    md.save(tmp_path, state)
    chex.assert_trees_all_equal(md.load(tmp_path, learner), state)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_an_nnx_module_starts_from_its_own_weights_and_statistics(mode):
    module = Nnx()
    module.layers(TASK.support.x + 3)
    getattr(module, mode)()
    learner = md.learner(module, md.regression(), transductive=True)
    state = md.init(learner, KEY, EPISODES)
    kernel, bias = head_of(state)
    found = adapted_scores(learner, state, TASK, steps=0)
    np.testing.assert_allclose(found, module.layers(TASK.query.x) @ kernel + bias, atol=1e-5)
    assert module.dropout.rate == 0.5


def test_a_pair_of_functions_equals_the_same_linen_module():
    module = nn.Sequential([nn.Dense(5), nn.tanh])
    parts = (md.query_dropout(0.3), md.bins(2, label_range=(-1, 1)))
    infos = []
    for model in (module, (module.init, module.apply)):
        learner = md.learner(model, md.regression(), regularizers=parts)
        infos.append(md.meta_step(learner, md.init(learner, KEY, EPISODES), KEY, EPISODES)[1])
    chex.assert_trees_all_close(*infos, rtol=1e-6)


def test_a_user_can_mark_a_site():
    class Marked(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(md.models.Site(name="middle")(nn.Dense(7)(x)))

    assert site_shapes(Marked(), (3,)) == {"input": (3,), "middle": (7,), "features": (2,)}


def test_integer_inputs_reach_an_embedding():
    episodes = md.Episodes(*(rows._replace(x=(rows.x > 0).astype(int)) for rows in EPISODES))
    learner = md.learner(nn.Embed(2, 4), md.regression())
    scores = adapted_scores(learner, md.init(learner, KEY, episodes), take(episodes, 0))
    chex.assert_shape(scores, (5, 1))
    chex.assert_tree_all_finite(scores)


@pytest.mark.parametrize(
    "attention",
    [
        lambda: nn.MultiHeadDotProductAttention(1, dropout_rate=0.5, deterministic=False),
        lambda: nnx.MultiHeadAttention(
            1, 2, dropout_rate=0.5, deterministic=False, decode=False, rngs=nnx.Rngs(0)
        ),
    ],
    ids=["linen", "nnx"],
)
def test_attention_dropout_acts_in_training_only(attention):
    episodes, other_key = make_episodes(row=(3, 2)), jax.random.key(1)
    learner = md.learner(attention(), md.regression(), inner=md.InnerLoop(1))
    state = md.init(learner, KEY, episodes)
    tested = [md.evaluate(learner, state, episodes, key=key) for key in (KEY, other_key)]
    trained = [md.meta_loss(learner, state, key, episodes) for key in (KEY, other_key)]
    assert tested[0] == tested[1]
    assert trained[0] != trained[1]


def test_batch_norm_on_one_support_row_only_centres():
    episodes = make_episodes(support=1, row=(1,))
    learner = md.learner(nn.BatchNorm(use_running_average=False), md.regression())
    state, task = with_head(md.init(learner, KEY, episodes), [[1]], [[0]]), take(episodes, 0)
    scores = adapted_scores(learner, state, task, steps=0)
    np.testing.assert_allclose(scores, task.query.x - task.support.x, rtol=1e-4)
