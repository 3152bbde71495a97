import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from helpers import KEY, make_episodes, take

import metadeconf as md

MLP = md.models.mlp((4,))
EPISODES = make_episodes()
SUPPORT, QUERY = EPISODES
CLASSES = make_episodes(ways=3, bins=2)


class NeedsMode(nn.Module):
    def __call__(self, x, train):
        return x


def regressor(*parts, model=MLP, **options):
    return md.learner(model, md.regression(), regularizers=parts, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: md.query_dropout(1.0), "below 1"),
        (lambda: md.query_dropout(float("nan")), "below 1"),
        (lambda: md.query_dropout(0.1, sites="hidden", columns=[0]), 'add "input"'),
        (lambda: md.query_dropout(0.1, columns=[-1]), "at least 0"),
        (lambda: md.query_dropout(0.1, columns=[False, True]), "index is False"),
        (lambda: md.InnerLoop(step_weights=md.annealed_weights), "call it"),
        (lambda: regressor(model=NeedsMode()), r"from_flax\(module, train=True\)"),
        (lambda: md.init(regressor(), 0, EPISODES), r"jax.random.key\(seed\)"),
        (lambda: md.bins(1), "at least 2"),
        (lambda: md.bins(2, weight=-1), "at least 0"),
        (lambda: md.bins(2, label_range=(1, 1)), "lowest below highest"),
        (lambda: md.classification(1), "at least 2"),
        (lambda: md.InnerLoop(steps=1.5), "whole number"),
        (lambda: md.InnerLoop(learning_rate=float("inf")), "finite"),
        (lambda: md.InnerLoop(2, step_weights=[1]), "1 step_weights for 2"),
        (lambda: md.InnerLoop(2, step_weights=[0, 0]), "All step_weights are 0"),
        (lambda: md.InnerLoop(2, step_weights="annealed"), "annealed_weights"),
        (lambda: md.models.convnet(downsample="max"), "stride, pool, none"),
        (lambda: regressor("dropout"), "such as md.query_dropout"),
        (lambda: regressor(backbone=md.maml), r"such as md.maml\(\)"),
        (lambda: regressor(optimizer=optax.adam), "such as optax.adam"),
        (lambda: regressor(model=md.models.mlp), "instance of a Flax"),
        (lambda: regressor(md.bins(2), md.bins(3)), "each bring a head"),
        (lambda: md.learner(MLP, md.regression), r"such as md.regression\(\)"),
        (
            lambda: md.learner(MLP, md.classification(2), regularizers=md.bins(2, 1, (0, 1))),
            "drop label_range",
        ),
    ],
)
def test_wrong_settings_name_the_remedy(build, message):
    with pytest.raises(md.InputError, match=message):
        build()


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (regressor(md.bins(2)), "Rows.bins, or for regression pass label_range"),
        (regressor(md.query_dropout(0.1, sites="conv")), "choose from hidden, input, features"),
        (regressor(md.query_dropout(0.1, columns=[3])), "columns 0 to 2"),
        (regressor(model=md.models.convnet()), "expected images"),
        (regressor(model=(lambda key, x: 1.0, lambda weights, x: x.sum())), r"\[rows, features\]"),
    ],
)
def test_a_learner_that_does_not_fit_the_data_fails_in_init(learner, message):
    with pytest.raises(md.InputError, match=message):
        md.init(learner, KEY, EPISODES)


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        (tuple(EPISODES), "Expected md.Episodes"),
        (md.Episodes(SUPPORT[:2], QUERY), "support must be md.Rows"),
        (take(EPISODES, 0), r"support.x has shape \[4, 3\]; expected \[tasks, rows, 3\]"),
        (take(EPISODES, slice(0)), "no tasks"),
        (md.Episodes(SUPPORT, take(QUERY, slice(2))), "as many tasks"),
        (md.Episodes(SUPPORT._replace(y=SUPPORT.y[..., 0]), QUERY), r"pass y\[..., None\]"),
        (md.Episodes(SUPPORT, QUERY._replace(mask=np.ones(5))), r"query.mask .* \[3, 5\]"),
        (md.Episodes(SUPPORT, QUERY._replace(y=QUERY.y.astype(str))), "must hold numbers"),
        (md.Episodes(SUPPORT, QUERY._replace(x=[[[1.0]], [[1.0], [2.0]]])), "pad .* mask"),
        (make_episodes(row=(4,)), "rows that the state was built for"),
        (make_episodes(targets=2), r"\[3, 4, 1\]"),
    ],
)
@pytest.mark.parametrize("function", [md.meta_step, md.meta_loss])
def test_wrong_episodes_name_the_array(function, episodes, message):
    learner = regressor()
    state = jax.eval_shape(lambda: md.init(learner, KEY, EPISODES))
    with pytest.raises(md.InputError, match=message):
        function(learner, state, KEY, episodes)


def test_adapt_and_predict_take_one_task():
    learner = regressor()
    state = md.init(learner, KEY, EPISODES)
    with pytest.raises(AssertionError, match=r"expected \[rows, 3\]"):
        md.adapt(learner, state, SUPPORT)
    with pytest.raises(md.InputError, match=r"result of md\.adapt"):
        md.predict(learner, state, QUERY.x[0])
    adapted = md.adapt(learner, state, take(SUPPORT, 0))
    with pytest.raises(ValueError, match=r"expected \[rows, 3\]"):
        md.predict(learner, adapted, QUERY.x[0, 0])
    with pytest.raises(md.InputError, match="uint8, but the state was built for floats"):
        md.predict(learner, adapted, QUERY.x[0].astype(np.uint8))
    with pytest.raises(md.InputError, match="point predictions only"):
        md.predict_distribution(learner, adapted, QUERY.x[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": CLASSES.query.y + 1}, r"query.y holds \[3\]; give integers from 0 to 2"),
        ({"bins": CLASSES.query.bins - 1}, r"query.bins holds \[-1\]"),
    ],
)
def test_labels_out_of_range_raise_or_under_jit_give_nan(change, message):
    learner = md.learner(MLP, md.classification(3), regularizers=md.bins(2))
    state = md.init(learner, KEY, CLASSES)
    episodes = CLASSES._replace(query=CLASSES.query._replace(**change))
    with pytest.raises(md.InputError, match=message):
        md.meta_loss(learner, state, KEY, episodes)
    assert np.isnan(jax.jit(md.meta_loss, static_argnums=0)(learner, state, KEY, episodes))


@pytest.mark.parametrize(
    ("parts", "ways"), [((md.bins(2),), 3), ((), 4), ((md.query_dropout(0.1),), 3)]
)
def test_a_state_from_another_learner_is_refused(parts, ways):
    state = md.init(md.learner(MLP, md.classification(3)), KEY, CLASSES)
    with pytest.raises(md.InputError, match="built for another learner"):
        md.meta_step(
            md.learner(MLP, md.classification(ways), regularizers=parts), state, KEY, CLASSES
        )


def test_array_scalars_and_a_lone_column_are_accepted():
    assert md.query_dropout(jax.numpy.array(0.5), columns=2) == md.query_dropout(0.5, columns=[2])


@pytest.mark.parametrize("names", [("twice", "twice"), ("features",), ("hidden",)])
def test_a_repeated_or_reserved_site_name_is_refused(names):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            site = md.models.Site(name=names[0])
            for _ in names:
                x = nn.Dense(3)(site(x))
            return x

    with pytest.raises(md.InputError, match=f"site name '{names[0]}' is reserved, or"):
        md.init(md.learner(Network(), md.regression()), KEY, EPISODES)


@pytest.mark.parametrize("part", [md.query_dropout(0.1, sites="input"), md.metamix(sites="input")])
def test_integer_inputs_cannot_be_dropped_or_mixed(part):
    rows = SUPPORT._replace(x=np.zeros(SUPPORT.x.shape, int))
    learner = md.learner(nn.Embed(2, 2), md.regression(), regularizers=part)
    with pytest.raises(md.InputError, match="inputs that are integers"):
        md.init(learner, KEY, md.Episodes(rows, rows))
