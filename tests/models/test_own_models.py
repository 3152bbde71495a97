"""A user's module gives in a learner what it gives in plain Flax, or an error with the remedy."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from helpers import KEY, adapted_scores, make_episodes, take

import metadeconf as md
from metadeconf.training.arrays import from_named_arrays, named_arrays

EPISODES = make_episodes(targets=2)
TASK, OTHER_KEY = take(EPISODES, 0), jax.random.key(1)
X = TASK.query.x


def own_head(model, episodes=EPISODES, **options):
    options = {"inner": md.InnerLoop(1, 0.1)} | options
    learner = md.learner(model, md.regression(), head=False, **options)
    return learner, md.init(learner, KEY, episodes)


def unadapted(model, episodes=EPISODES, **options):
    return adapted_scores(*own_head(model, episodes, **options), take(episodes, 0), steps=0)


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0)(nn.Dense(4)(x))
        return nn.Dense(2)(nn.tanh(x))


class NnxNormed(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.tanh(self.norm(self.first(x))))


@pytest.fixture(scope="module")
def variables():
    first = Normed().init(OTHER_KEY, X)
    return first | Normed().apply(first, 3 * X + 1, train=True, mutable="batch_stats")[1]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda variables: Normed().bind(variables),
        lambda variables: md.models.from_flax(Normed(), variables=variables),
        lambda variables: md.models.frozen(Normed().bind(variables)),
        lambda variables: md.models.frozen(
            md.models.from_flax(Normed().bind(variables), train=True)
        ),
        lambda variables: md.models.lora(Normed().bind(variables), 2, whole="Dense_1"),
        lambda variables: (lambda key, x: variables, Normed().apply),
    ],
)
def test_trained_variables_go_in_and_come_out_as_they_are(variables, wrap):
    learner, state = own_head(wrap(variables))
    chex.assert_trees_all_equal(md.weights(learner, state), variables)
    found = adapted_scores(learner, state, TASK, steps=0)
    np.testing.assert_allclose(found, Normed().apply(variables, X), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda variables: nn.Sequential([Normed().bind(variables), nn.relu]),
            "is bound to variables",
        ),
        (
            lambda variables: md.models.from_flax(Normed(), variables=variables["params"]),
            "'params'",
        ),
        (lambda variables: md.models.from_flax(nn.Dense(2), variables=variables), "do not fit"),
        (
            lambda _: md.models.from_flax(
                NnxNormed(), variables={"first": nnx.state(NnxNormed().first)}
            ),
            "do not fit the module at last/",
        ),
        (lambda _: md.models.from_flax(nn.remat(Masked)()), "runs under a transform"),
        (lambda _: (Noisy(False).init, Noisy(False).apply), "give the Flax module itself"),
        (lambda variables: md.models.lora(Normed(), layers="Conv_*"), "no layer under 'Conv_"),
    ],
)
def test_variables_that_would_be_lost_are_refused(variables, make, message):
    with pytest.raises(md.InputError, match=message):
        md.meta_loss(*own_head(make(variables)), KEY, EPISODES)


def test_an_adapted_linen_model_runs_alone_with_its_tasks_statistics():
    learner, state = own_head(md.models.from_flax(Normed(), train=True))
    adapted = md.adapt(learner, state, TASK.support)
    alone = Normed().apply(md.weights(learner, adapted), X, train=False)
    np.testing.assert_allclose(alone, md.predict(learner, adapted, X), atol=1e-5)
    chex.assert_trees_all_equal(
        md.weights(learner, state)["batch_stats"], Normed().init(KEY, X)["batch_stats"]
    )
    assert np.abs(alone - adapted_scores(learner, state, TASK, steps=0)).max() > 0.01


def test_an_nnx_module_keeps_its_statistics_when_frozen_and_takes_adapted_weights():
    module = NnxNormed()
    module(3 * X + 1)
    frozen, (learner, state) = unadapted(md.models.frozen(module)), own_head(module)
    module.eval()
    np.testing.assert_allclose(frozen, module(X), atol=1e-5)
    adapted = md.adapt(learner, state, TASK.support)
    nnx.update(module, md.weights(learner, adapted))
    np.testing.assert_allclose(module(X), md.predict(learner, adapted, X), atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"regularizers": md.bins(2, 1, (-1, 1))}, {"backbone": md.ridge()}]
)
def test_the_librarys_head_comes_out_as_a_dense_layer(options):
    learner = md.learner(nn.Dense(4), md.regression(), **options)
    adapted = md.adapt(learner, md.init(learner, KEY, EPISODES), TASK.support)
    features, head = (
        nn.Dense(4).apply(md.weights(learner, adapted), X),
        md.weights(learner, adapted, "head"),
    )
    np.testing.assert_allclose(
        features @ head["kernel"] + head["bias"], md.predict(learner, adapted, X), atol=1e-5
    )


def test_weights_that_would_not_give_the_same_model_are_refused():
    learner, state = own_head(nn.Dense(2), backbone=md.t_net())
    with pytest.raises(md.InputError, match="t_net acts inside the network"):
        md.weights(learner, md.adapt(learner, state, TASK.support))


def test_the_initial_weights_come_out_under_a_method_that_acts_inside():
    learner, state = own_head(nn.Dense(2), backbone=md.cavia())
    alone = nn.Dense(2).apply(md.weights(learner, state), X)
    np.testing.assert_allclose(alone, adapted_scores(learner, state, TASK, steps=0), atol=1e-6)


def test_a_pairs_running_averages_are_not_trained_and_its_earlier_states_load(variables):
    learner, state = own_head((Normed().init, Normed().apply))
    stepped, _ = md.meta_step(learner, state, KEY, EPISODES)
    before, after = (md.weights(learner, source) for source in (state, stepped))
    chex.assert_trees_all_equal(before["batch_stats"], after["batch_stats"])
    assert (before["params"]["Dense_0"]["kernel"] != after["params"]["Dense_0"]["kernel"]).all()
    # The first release stored them as weights, with Adam's moments.
    earlier = {
        name: array for name, array in named_arrays(stepped).items() if "constants" not in name
    }
    for name, array in named_arrays(stepped.constants).items():
        trees = ("params", "optimizer_state.0.mu", "optimizer_state.0.nu")
        earlier |= {f"{tree}.weights.model.{name}": array * (tree == "params") for tree in trees}
    chex.assert_trees_all_equal(from_named_arrays(earlier, state, "old"), stepped)


def test_a_pair_that_hands_over_trained_variables_keeps_all_that_are_no_parameters():
    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(x) * self.variable("scales", "gain", jnp.ones, 2).value

    variables, module = Scaled().init(KEY, X), NnxNormed()
    module.eval()
    graph, tree = nnx.split(module)
    for pair, constants in (
        ((lambda *_: variables, Scaled().apply), {"scales.gain"}),
        (
            (lambda *_: tree, lambda tree, x: nnx.merge(graph, tree)(x)),
            {"norm.mean.value", "norm.var.value"},
        ),
    ):
        assert set(named_arrays(own_head(pair)[1].constants)) == constants


def test_an_nnx_modules_variables_may_be_a_plain_dict():
    module = NnxNormed()
    module(3 * X + 1)
    model = md.models.from_flax(NnxNormed(), variables=nnx.to_pure_dict(nnx.state(module)))
    chex.assert_trees_all_equal(md.weights(*own_head(model)), nnx.state(module))


class Masked(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False)(x, mask=x[..., :1] > -0.5).mean(1)


class NnxMasked(nnx.BatchNorm):
    def __call__(self, x):
        return super().__call__(x, mask=x[..., :1] > -0.5).mean(1)


class Rectified(nn.BatchNorm):
    def __call__(self, x):
        return nn.relu(super().__call__(x, use_running_average=False)).mean(1)


@pytest.mark.parametrize("make", [Masked, Rectified, lambda: NnxMasked(2, rngs=nnx.Rngs(0))])
def test_batch_norm_keeps_its_mask_and_a_subclasss_own_code(make):
    episodes, module = make_episodes(row=(6, 2), targets=2), make()
    x = episodes.query.x[0]
    found = unadapted(module, episodes, transductive=True)
    expected = module.init_with_output(KEY, x)[0] if isinstance(module, nn.Module) else module(x)
    np.testing.assert_allclose(found, expected, atol=1e-5)


class Noisy(nn.Module):
    deterministic: bool = True

    @nn.compact
    def __call__(self, x, train=False, jitter=False, key=None):
        if train or jitter or not self.deterministic:
            x += jax.random.normal(self.make_rng("noise") if key is None else key, x.shape)
        return nn.Dense(2)(x)


@dataclasses.dataclass(frozen=True)
class Config:
    deterministic: bool = False


class Configured(nn.Module):
    config: Config = Config()

    @nn.compact
    def __call__(self, x):
        return Noisy()(self.perturb("inputs", x), jitter=not self.config.deterministic)


class NnxNoisy(nnx.Module):
    def __init__(self):
        self.dropout, self.last = nnx.Dropout(0.5), nnx.Linear(3, 2, rngs=nnx.Rngs(0))

    def __call__(self, x, rngs=None, key=None):
        return self.last(self.dropout(x, rngs=rngs if key is None else key))


class Scanned(nnx.Module):
    def __init__(self):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def block(rngs):
            return nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

        self.blocks, self.last = block(nnx.Rngs(0)), nnx.Linear(3, 2, rngs=nnx.Rngs(1))

    def __call__(self, x):
        through = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.last(through(x, self.blocks))


def noisy_pair(weights, x, key, training):
    return (x + training * jax.random.normal(key, x.shape)) @ weights


@pytest.mark.parametrize(
    "make",
    [
        lambda: md.models.from_flax(Noisy(), train=True),
        lambda: md.models.from_flax(Noisy(), train=True, key=KEY),
        lambda: md.models.from_flax(Noisy(), jitter=True, at_test={"jitter": False}),
        lambda: Noisy(deterministic=False),
        lambda: nn.Sequential([nn.Dense(3), Noisy(deterministic=False)]),
        Configured,
        lambda: nn.Sequential([nn.jit(nn.Dropout)(0.5, deterministic=False), nn.Dense(2)]),
        NnxNoisy,
        lambda: md.models.from_flax(NnxNoisy(), rngs=nnx.Rngs(0)),
        lambda: md.models.from_flax(NnxNoisy(), key=KEY),
        Scanned,
        lambda: (lambda key, x: jnp.ones((3, 2)), noisy_pair),
    ],
)
@pytest.mark.slow
def test_a_models_own_noise_is_fresh_in_training_and_off_at_test_time(make):
    learner, state = own_head(make())
    keys = (KEY, OTHER_KEY)
    assert len({float(md.meta_loss(learner, state, key, EPISODES)) for key in keys}) == 2
    assert len({md.evaluate(learner, state, EPISODES, key=key) for key in keys}) == 1


def test_a_switch_of_unknown_meaning_that_leaves_noise_on_is_refused():
    with pytest.raises(md.InputError, match=r"at_test=\{'jitter': False\}"):
        own_head(md.models.from_flax(Noisy(), jitter=True))


class Spectral(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.SpectralNorm(nn.Dense(2))(x, update_stats=True)


@pytest.mark.parametrize("wrap", [lambda model: model, md.models.lora])
def test_linens_spectral_norm_gives_its_own_values_and_keeps_its_estimate_current(wrap):
    variables = Spectral().init(KEY, X)
    expected, updated = Spectral().apply(variables, X, mutable="batch_stats")
    learner, state = own_head(wrap(md.models.from_flax(Spectral(), variables=variables)))
    np.testing.assert_allclose(adapted_scores(learner, state, TASK, steps=0), expected, atol=1e-5)
    stepped, _ = md.meta_step(learner, state, KEY, EPISODES)
    chex.assert_trees_all_close(
        md.weights(learner, stepped)["batch_stats"], updated["batch_stats"], atol=1e-5
    )


@pytest.mark.parametrize("norm", [nnx.WeightNorm, nnx.SpectralNorm])
def test_nnxs_norms_of_weights_give_their_own_values_and_train(norm, tmp_path):
    module = norm(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    learner, state = own_head(module)
    np.testing.assert_allclose(adapted_scores(learner, state, TASK, steps=0), module(X), atol=1e-5)
    stepped, info = md.meta_step(learner, state, KEY, EPISODES)
    assert 0 < info.gradient_norm < np.inf
    md.save(tmp_path, stepped)
    chex.assert_trees_all_equal(md.load(tmp_path, learner), stepped)


class Packed(nn.Module):
    @nn.compact
    def __call__(self, x):
        embedded = nn.Embed(1000, 2, embedding_init=nn.initializers.normal(1))(x[:, 0].astype(int))
        return embedded + nn.Dense(2)(x[:, 1:])


@pytest.mark.parametrize("model", [Packed(), (Packed().init, Packed().apply)])
def test_ids_among_the_inputs_are_not_rounded_to_fewer_bits(model):
    episodes = md.Episodes(*(rows._replace(x=rows.x.copy()) for rows in EPISODES))
    episodes.query.x[..., 0], episodes.support.x[..., 0] = np.arange(901, 906), 3
    narrow = unadapted(model, episodes, compute_dtype=jnp.bfloat16)
    np.testing.assert_allclose(narrow, unadapted(model, episodes), atol=0.05)


def test_with_its_own_head_a_models_features_are_its_last_layers_inputs():
    class Blank(md.Regularizer):
        def at_site(self, params, site, values, context):
            return values * (site != "features")

    module = nn.Sequential([nn.Dense(4), nn.Dense(2, bias_init=nn.initializers.ones)])
    np.testing.assert_array_equal(unadapted(module, regularizers=Blank()), np.ones((5, 2)))
    with pytest.raises(md.InputError, match="shows no place for it"):
        own_head((module.init, module.apply), regularizers=md.query_dropout(0.1))


def test_lora_reaches_attention_and_changes_each_kernel_by_its_rank():
    episodes, module = make_episodes(row=(4, 8)), nn.MultiHeadAttention(2)
    learner = md.learner(md.models.lora(module, 1), md.regression(), inner=md.InnerLoop(2, 0.1))
    state = md.init(learner, KEY, episodes)
    adapted = md.adapt(learner, state, take(episodes.support, 0))
    first, last = (md.weights(learner, source)["params"] for source in (state, adapted))
    for name in ("query", "key", "value", "out"):
        change = (last[name]["kernel"] - first[name]["kernel"]).reshape(8, 8)
        assert np.linalg.matrix_rank(change, tol=1e-6) == 1
        np.testing.assert_array_equal(last[name]["bias"], first[name]["bias"])
