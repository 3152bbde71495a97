"""The baselines' defining properties. Dropout, bins and the mixing methods have their own files."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from flax import linen as nn
from helpers import (
    KEY,
    adapted_scores,
    build,
    head_of,
    loss_and_gradient,
    make_episodes,
    take,
    with_part_params,
)
from reference import cross_entropy, dense, features, mse, network

import metadeconf as md
from metadeconf.base.contexts import Pass
from metadeconf.regularizers.taml import inequality

EPISODES = make_episodes(tasks=1)
TASK = SUPPORT, QUERY = take(EPISODES, 0)
KEYS = jax.random.split(KEY, 4000)
LINEAR, NO_STEPS = md.models.mlp(()), md.InnerLoop(0)
# The two linear layers make the effect of noise between them a closed form.
ENCODER = nn.Dense(4)


def losses(learner, state, episodes=EPISODES):
    return jax.vmap(lambda key: md.meta_loss(learner, state, key, episodes))(KEYS)


def test_a_label_shift_is_uniform_and_the_same_in_both_sets():
    shifted = jax.vmap(lambda key: md.label_shift(2.0).rewrite_task(key, TASK))(KEYS)
    shifts = np.concatenate([shifted.support.y - SUPPORT.y, shifted.query.y - QUERY.y], axis=1)
    assert np.ptp(shifts, axis=1).max() < 1e-5
    assert np.quantile(shifts, [0, 0.25, 0.5, 1]) == pytest.approx([-2, -1, 0, 2], abs=0.08)
    wrapped = md.label_shift(2.0, period=1.0).rewrite_task(KEYS[0], TASK)
    np.testing.assert_allclose(wrapped.query.y, shifted.query.y[0] % 1, atol=1e-6)


def test_a_label_shuffle_is_a_uniform_permutation_and_the_same_in_both_sets():
    task = md.Episodes(md.Rows(None, jnp.eye(3)), md.Rows(None, jnp.eye(3)[::-1]))
    support, query = jax.vmap(lambda key: md.label_shuffle().rewrite_task(key, task))(KEYS)
    np.testing.assert_array_equal(support.y, query.y[:, ::-1])
    _, counts = np.unique(support.y.argmax(-1), axis=0, return_counts=True)
    assert counts / len(KEYS) == pytest.approx([1 / 6] * 6, abs=0.02)


def test_mr_weights_adds_the_summed_kl_and_the_variance_of_its_noise():
    learner, state = build(
        EPISODES, md.mr_weights(0.1, deviation=0.5), model=ENCODER, inner=NO_STEPS
    )
    encoder, head = state.params["weights"]["model"], state.params["weights"]["head"]
    clean = mse(dense(head, dense(encoder, QUERY.x)), QUERY.y)
    variance = 0.5**2 * (QUERY.x**2).sum(1).mean() * (head["kernel"] ** 2).sum()
    kl = ((encoder["kernel"] ** 2 + 0.5**2 - 1) / 2 - np.log(0.5)).sum()
    assert losses(learner, state).mean() == pytest.approx(
        float(clean + variance + 0.1 * kl), rel=0.03
    )
    params = state.params["parts"][1]
    penalty = learner.regularizers[0].penalty(params, state.params["weights"])
    assert penalty == pytest.approx(float(0.1 * kl), rel=1e-5)
    assert md.evaluate(learner, state, EPISODES).mean == pytest.approx(float(clean), rel=1e-5)


def test_mr_activations_adds_the_mean_kl_and_the_variance_of_its_noise():
    learner, state = build(EPISODES, md.mr_activations(3.0), model=ENCODER, inner=NO_STEPS)
    encoder, head = state.params["weights"]["model"], state.params["weights"]["head"]
    mean = dense(encoder, QUERY.x)
    deviation = jax.nn.softplus(dense(state.params["parts"][1]["model"], QUERY.x))
    clean = mse(dense(head, mean), QUERY.y)
    variance = (deviation**2 @ head["kernel"] ** 2).mean()
    kl = ((mean**2 + deviation**2 - 1) / 2 - jnp.log(deviation)).mean()
    assert losses(learner, state).mean() == pytest.approx(
        float(clean + variance + 3 * kl), rel=0.03
    )
    assert md.evaluate(learner, state, EPISODES).mean == pytest.approx(float(clean), rel=1e-5)


@pytest.mark.parametrize(("noise", "zeros"), [("binary", 0.2), ("gaussian", 0)])
def test_dropgrad_noise_has_mean_one_and_the_published_variance(noise, zeros):
    gradient = {"a": jnp.full(50_000, 2.0), "b": jnp.full(50_000, 2.0)}
    noisy = md.dropgrad(0.2, noise=noise).inner_gradient(None, gradient, Pass("support", True, KEY))
    factors = np.asarray(noisy["a"]) / 2
    measured = factors.mean(), factors.var(), (factors == 0).mean()
    assert measured == pytest.approx((1, 0.25, zeros), abs=0.01)
    assert abs(np.corrcoef(noisy["a"], noisy["b"])[0, 1]) < 0.02


def test_dropgrad_draws_anew_in_each_inner_step():
    x = np.zeros((1, 1, 1), "f4")
    episodes = md.Episodes(md.Rows(x, x + 1), md.Rows(x, x + 1))
    built = build(episodes, md.dropgrad(0.5, noise="binary"), model=LINEAR)
    # Only the bias learns. Each step that is kept multiplies the error by 1 − 0.1·2·2.
    values, counts = np.unique(np.round(losses(*built, episodes), 4), return_counts=True)
    assert values == pytest.approx([0.6**4, 0.6**2, 1], abs=1e-4)
    assert counts / len(KEYS) == pytest.approx([0.25, 0.5, 0.25], abs=0.03)


def test_meta_dropout_queries_are_scaled_by_the_twin_and_test_steps_average_the_noise():
    part, inner = md.meta_dropout(20_000), md.InnerLoop(1, 0.1)
    learner, state = build(EPISODES, part, model=ENCODER, inner=inner)
    params = optax.tree.random_like(KEY, state.params["parts"][1])
    state = with_part_params(state, 1, optax.tree.scale(0.3, params))
    twins = state.params["parts"][1]

    def scores(weights, x, inner_noise=0, outer_noise=0):
        values = dense(weights["model"], x)
        values *= jax.nn.softplus(dense(twins["model"], x) + inner_noise)
        spread = jax.nn.softplus(dense(twins["head"], values))
        return dense(weights["head"], values) + spread * outer_noise

    generator = np.random.default_rng(0)
    noise = [generator.normal(size=(20_000, 4, width)) for width in (4, 1)]
    fast = reference.descend(
        lambda fast: mse(scores(fast, SUPPORT.x, *noise), SUPPORT.y), state.params["weights"], [0.1]
    )
    expected = scores(fast, QUERY.x)
    np.testing.assert_allclose(adapted_scores(learner, state, TASK), expected, atol=0.02)
    assert np.abs(expected - scores(state.params["weights"], QUERY.x)).max() > 0.1


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        ("theil", 0.187445),
        ("generalized_entropy_0", 0.202733),
        ("generalized_entropy_2", 0.194444),
        ("atkinson", 0.183503),
        ("gini", 0.333333),
        ("log_variance", 0.421850),
    ],
)
def test_inequality_measures_have_their_hand_computed_values(measure, expected):
    values, real = jnp.array([1.0, 2, 3, 6, 0]), jnp.arange(5) < 4
    assert inequality(measure, values, real) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("measure", ["entropy", "initial_entropy", "theil"])
@pytest.mark.slow
def test_taml_adds_its_measure_on_the_support_sets(measure):
    episodes = make_episodes(ways=3)
    learner, state = build(episodes, md.taml(0.7, measure=measure), ways=3)

    def one_task(weights, task):
        def entropy(weights):
            chances = jax.nn.softmax(network(weights, task.support.x))
            return -(chances * jnp.log(chances)).sum(1).mean()

        fast = reference.adapted(weights, task.support, loss=cross_entropy)
        first = cross_entropy(network(weights, task.support.x), task.support.y)
        query = cross_entropy(network(fast, task.query.x), task.query.y)
        return query, first, entropy(weights), entropy(fast)

    def outer_loss(params):
        query, first, before, after = jax.vmap(one_task, (None, 0))(params["weights"], episodes)
        ratios = first / first.mean()
        terms = {
            "entropy": after - before,
            "initial_entropy": -before,
            "theil": ratios * jnp.log(ratios),
        }
        return jnp.mean(query + 0.7 * terms[measure])

    expected = jax.jit(jax.value_and_grad(outer_loss))(state.params)
    chex.assert_trees_all_close(loss_and_gradient(learner, state, episodes), expected, atol=1e-5)


def test_ifsl_averages_the_probabilities_of_one_head_per_slice():
    episodes = make_episodes(tasks=1, ways=3)
    support, query = task = take(episodes, 0)
    learner, state = build(episodes, md.ifsl(2), ways=3, backbone=md.anil())
    weights = state.params["weights"]

    def chances(head, x):
        slices = jnp.split(features(weights, x), 2, axis=1)
        return sum(jax.nn.softmax(dense(take(head, i), slices[i])) for i in range(2)) / 2

    head = reference.descend(
        lambda head: -jnp.log(chances(head, support.x))[np.arange(4), support.y].mean(),
        weights["head"],
    )
    predicted = np.exp(adapted_scores(learner, state, task))
    np.testing.assert_allclose(predicted, chances(head, query.x), atol=1e-5)


@pytest.mark.parametrize("slices", [1, 2])
def test_class_wise_ifsl_reads_the_means_of_the_classes_that_a_row_resembles(slices):
    classes = np.repeat(np.arange(2), 20)
    x = (8 * np.eye(2)[classes] - 4 + np.random.default_rng(0).normal(size=(40, 2))).astype("f4")
    model = md.pretrain(LINEAR, KEY, x, classes, steps=400)
    rows = md.Rows(x[None], np.zeros((1, 40, 1), "f4"))
    episodes = md.Episodes(rows, rows)
    part = md.ifsl(slices, class_wise=True)
    learner, state = build(episodes, part, model=model, inner=NO_STEPS)
    means = np.stack([x[:20].mean(0), x[20:].mean(0)])[classes]
    kernel = head_of(state)[0]
    expected = np.mean(
        [
            np.c_[features, resembled] @ kernel[index]
            for index, (features, resembled) in enumerate(
                zip(np.split(x, slices, 1), np.split(means, slices, 1), strict=True)
            )
        ],
        axis=0,
    )
    scores = adapted_scores(learner, state, take(episodes, 0))
    np.testing.assert_allclose(scores, expected, atol=0.1)


def test_a_pretrained_model_treats_each_row_alone_and_is_read_from_its_cache(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(30, 3)).astype("f4"), np.arange(30) % 3
    network = md.models.mlp((4,), batch_norm=True)
    model, again = (md.pretrain(network, KEY, x, y, steps=5, cache=tmp_path) for _ in range(2))
    chex.assert_trees_all_equal(model.learned, again.learned)
    assert len(list(tmp_path.iterdir())) == 1
    learner, state = build(EPISODES, model=model, transductive=True)
    adapted = md.adapt(learner, state, SUPPORT)
    together, alone = (md.predict(learner, adapted, rows) for rows in (x, x[:1]))
    np.testing.assert_allclose(together[:1], alone, atol=1e-6)


def test_weight_decay_equals_optaxs_decayed_weights():
    stepped = (
        md.meta_step(*built, KEY, EPISODES)[0].params["weights"]
        for built in (
            build(EPISODES, md.weight_decay(0.3), optimizer=optax.sgd(0.1)),
            build(EPISODES, optimizer=optax.chain(optax.add_decayed_weights(0.3), optax.sgd(0.1))),
        )
    )
    chex.assert_trees_all_close(*stepped, atol=1e-6)


def test_meta_dropouts_noise_stays_out_of_the_statistics_that_queries_use():
    episodes, model = make_episodes(), md.models.mlp((6,), batch_norm=True)
    built, task = build(episodes, md.meta_dropout(2), model=model), take(episodes, 0)
    first, second = (adapted_scores(*built, task, key=jax.random.key(n), steps=0) for n in (1, 2))
    np.testing.assert_array_equal(first, second)
