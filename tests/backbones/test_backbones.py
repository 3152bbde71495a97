"""Each backbone's defining property, against a route that does not use the library's loops."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from helpers import (
    KEY,
    adapted_scores,
    build,
    in_float64,
    loss_and_gradient,
    make_episodes,
    take,
    with_part_params,
)
from reference import dense, descend, features, mse, network

import metadeconf as md
from metadeconf.base.weight_names import overlay

EPISODES = make_episodes(tasks=1, support=6)
TASK = SUPPORT, QUERY = take(EPISODES, 0)


def assert_matches(learner, state, outer_loss):
    """The library's loss and meta-gradient equal those of `outer_loss(params)`."""
    expected = jax.jit(jax.value_and_grad(outer_loss))(state.params)
    chex.assert_trees_all_close(
        loss_and_gradient(learner, state, EPISODES), expected, rtol=1e-4, atol=1e-5
    )


def perturbed(tree):
    return optax.tree.add_scale(tree, 0.1, optax.tree.random_like(KEY, tree))


def test_anil_adapts_the_head_and_trains_the_body_through_the_support_set():
    def outer_loss(params):
        weights = params["weights"]
        seen = features(weights, SUPPORT.x)
        head = descend(lambda head: mse(dense(head, seen), SUPPORT.y), weights["head"])
        return mse(dense(head, features(weights, QUERY.x)), QUERY.y)

    assert_matches(*build(EPISODES, backbone=md.anil()), outer_loss)


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": md.anil(), "inner": md.InnerLoop(4, 0.1)},
        {"backbone": md.anil(), "inner": md.InnerLoop(4, 0.1, step_weights=[1, 1, 1, 1])},
        {"backbone": md.ridge()},
        {"backbone": md.protonet()},
    ],
)
def test_head_only_backbones_run_the_body_once_for_each_set(options):
    runs = []

    def apply(weights, x):
        jax.debug.callback(lambda: runs.append(len(x)))
        return x @ weights

    episodes = make_episodes(tasks=1, support=6, ways=3)
    model = (lambda key, x: jnp.eye(3), apply)
    built = build(episodes, model=model, ways=3, **options)
    runs.clear()
    jax.block_until_ready(md.meta_step(*built, KEY, episodes))
    jax.effects_barrier()
    assert sorted(runs) == [5, 6]


def test_meta_sgd_starts_at_the_inner_rates_and_steps_each_weight_by_its_own():
    inner = md.InnerLoop(2, 0.1, head_learning_rate=0.2)
    learner, state = build(EPISODES, backbone=md.meta_sgd(), inner=inner)
    rates = state.params["parts"][0]
    np.testing.assert_allclose(rates["model/Dense_0/kernel"], np.full((3, 6), 0.1))
    np.testing.assert_allclose(rates["head/kernel"], np.full((4, 1), 0.2))

    def outer_loss(params):
        rates = overlay(params["weights"], params["parts"][0])
        fast = reference.adapted(params["weights"], SUPPORT, [rates, rates])
        return mse(network(fast, QUERY.x), QUERY.y)

    assert_matches(learner, with_part_params(state, 0, perturbed(rates)), outer_loss)


def test_t_net_with_identity_transforms_adapts_as_maml_does():
    images = make_episodes(row=(6, 6, 1), ways=3)
    scores = (
        adapted_scores(
            *build(images, model=md.models.convnet(4, blocks=2), ways=3, backbone=backbone),
            take(images, 0),
        )
        for backbone in (md.t_net(), md.maml())
    )
    chex.assert_trees_all_close(*scores, atol=1e-5)


def test_t_net_maps_each_layers_output_before_its_activation():
    def outer_loss(params):
        maps = params["parts"][0]

        def warped(weights, x):
            for name in ("Dense_0", "Dense_1"):
                x = jnp.tanh(dense(weights["model"][name], x) @ maps[f"model/{name}"])
            return dense(weights["head"], x) @ maps["head"]

        fast = descend(lambda fast: mse(warped(fast, SUPPORT.x), SUPPORT.y), params["weights"])
        return mse(warped(fast, QUERY.x), QUERY.y)

    learner, state = build(EPISODES, backbone=md.t_net())
    assert_matches(
        learner, with_part_params(state, 0, perturbed(state.params["parts"][0])), outer_loss
    )


def appended(weights, maps, context, x):
    first = weights["model"]["Dense_0"]
    longer = first | {"kernel": jnp.concatenate([first["kernel"], maps])}
    x = jnp.concatenate([x, jnp.tile(context, (len(x), 1))], axis=1)
    return network(weights | {"model": weights["model"] | {"Dense_0": longer}}, x)


def modulated(weights, maps, context, x):
    scale, shift = 1 + context @ maps[:, 0], context @ maps[:, 1]
    return dense(weights["head"], scale * features(weights, x) + shift)


@pytest.mark.parametrize(("site", "run"), [(None, appended), ("features", modulated)])
def test_cavia_adapts_only_a_context_that_starts_at_zero(site, run):
    def outer_loss(params):
        (maps,) = jax.tree.leaves(params["parts"][0])

        def loss(context, rows=SUPPORT):
            return mse(run(params["weights"], maps, context, rows.x), rows.y)

        return loss(descend(loss, jnp.zeros(5)), QUERY)

    assert_matches(*build(EPISODES, backbone=md.cavia(5, site=site)), outer_loss)


def test_reptile_moves_toward_the_mean_adapted_weights_and_needs_no_query_rows():
    episodes = make_episodes(query=0)
    learner, state = build(episodes, backbone=md.reptile(), optimizer=optax.sgd(0.3))
    start = state.params["weights"]
    ends = jax.jit(jax.vmap(lambda support: reference.adapted(start, support)))(episodes.support)
    chex.assert_trees_all_close(
        md.meta_step(learner, state, KEY, episodes)[0].params["weights"],
        jax.tree.map(lambda first, last: first + 0.3 * (last.mean(0) - first), start, ends),
        atol=1e-6,
    )


@pytest.mark.parametrize("not_adapted", [(), ("Dense_0",)])
def test_the_implicit_gradient_equals_the_unrolled_one_at_convergence(not_adapted, float64):
    strength, steps, rate = 5.0, 300, 0.05
    episodes = make_episodes(tasks=1, support=6, dtype="f8")
    support, query = take(episodes, 0)
    inner = md.InnerLoop(steps, rate, not_adapted=not_adapted)
    learner, state = build(episodes, backbone=md.imaml(strength, solver_steps=60), inner=inner)
    state = in_float64(state)

    def unrolled(params):
        start = params["weights"]

        def held(fast):
            return fast | {"model": fast["model"] | {n: start["model"][n] for n in not_adapted}}

        def loss(fast):
            pull = strength / 2 * optax.tree.norm(optax.tree.sub(held(fast), start), squared=True)
            return mse(network(held(fast), support.x), support.y) + pull

        fast = jax.lax.fori_loop(0, steps, lambda _, fast: descend(loss, fast, [rate]), start)
        return mse(network(held(fast), query.x), query.y)

    chex.assert_trees_all_close(
        loss_and_gradient(learner, state, episodes),
        jax.jit(jax.value_and_grad(unrolled))(state.params),
        atol=1e-6,
    )


def test_protonet_scores_by_distance_to_class_means_and_never_picks_an_absent_class():
    support = md.Rows(np.array([[0.0, 0], [2, 0], [0, 3]]), np.array([0, 0, 2]))
    episodes = md.Episodes(*[jax.tree.map(lambda leaf: leaf[None], support)] * 2)
    learner, state = build(episodes, model=md.models.mlp(()), ways=3, backbone=md.protonet())
    scores = md.predict(learner, md.adapt(learner, state, support), np.array([[1.0, 1], [0, 0]]))
    np.testing.assert_allclose(scores[:, [0, 2]], [[-1, -5], [-1, -9]])
    assert (scores.argmin(1) == 1).all()


@pytest.mark.parametrize(("rows", "ways"), [(3, None), (12, None), (6, 3)])
def test_ridge_solves_the_penalised_least_squares_problem(rows, ways):
    episodes = make_episodes(support=rows, targets=2, ways=ways)
    learner, state = build(episodes, ways=ways, backbone=md.ridge(0.3))
    support, query = task = take(episodes, 0)
    seen, asked = (
        np.c_[features(state.params["weights"], x), np.ones(len(x))] for x in (support.x, query.x)
    )
    y = 10 * np.eye(ways)[support.y] if ways else support.y
    stacked = np.r_[seen, np.sqrt(0.3 * rows) * np.eye(5)], np.r_[y, np.zeros((5, y.shape[1]))]
    expected = asked @ np.linalg.lstsq(*stacked)[0]
    np.testing.assert_allclose(adapted_scores(learner, state, task), expected, atol=1e-4)


def test_learned_rates_differ_by_array_and_step_and_further_steps_keep_the_last():
    learner, state = build(EPISODES, inner=md.InnerLoop(2, 0.1, learn_rates=True, test_steps=3))
    state = state.replace(params=state.params | {"rates": perturbed(state.params["rates"])})

    def scores(params, steps):
        rates = [overlay(params["weights"], take(params["rates"], step)) for step in steps]
        return network(reference.adapted(params["weights"], SUPPORT, rates), QUERY.x)

    assert_matches(learner, state, lambda params: mse(scores(params, [0, 1]), QUERY.y))
    expected = scores(state.params, [0, 1, 1])
    np.testing.assert_allclose(adapted_scores(learner, state, TASK), expected, atol=1e-5)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1, momentum=0.9), optax.adam(0.05, eps=1e-3)])
def test_an_inner_optimizer_equals_a_plain_optax_loop(optimizer):
    def outer_loss(params):
        fast = params["weights"]
        memory = optimizer.init(fast)
        for _ in range(2):
            gradient = jax.grad(lambda fast: mse(network(fast, SUPPORT.x), SUPPORT.y))(fast)
            updates, memory = optimizer.update(gradient, memory)
            fast = optax.apply_updates(fast, updates)
        return mse(network(fast, QUERY.x), QUERY.y)

    assert_matches(*build(EPISODES, inner=md.InnerLoop(2, optimizer=optimizer)), outer_loss)


@pytest.mark.parametrize("optimizer", [optax.adam(0.01), optax.rmsprop(0.01), optax.lion(0.01)])
@pytest.mark.slow
def test_an_inner_gradient_of_exactly_zero_leaves_the_meta_gradient_finite(optimizer):
    blank_column = EPISODES._replace(
        support=EPISODES.support._replace(x=SUPPORT.x[None] * [0, 1, 1])
    )
    built = build(EPISODES, inner=md.InnerLoop(2, optimizer=optimizer))
    chex.assert_tree_all_finite(loss_and_gradient(*built, blank_column))


def test_an_inner_optimizer_may_search_along_a_line():
    inner = md.InnerLoop(20, optimizer=optax.lbfgs(), first_order=True)
    on_support = EPISODES._replace(query=EPISODES.support)
    built = build(EPISODES, model=md.models.mlp(()), inner=inner)
    residual = np.linalg.lstsq(np.c_[SUPPORT.x, np.ones(6)], SUPPORT.y)[1].item() / 6
    loss, gradient = loss_and_gradient(*built, on_support)
    assert loss == pytest.approx(residual, rel=1e-3)
    chex.assert_tree_all_finite(gradient)


def test_a_layer_that_is_not_adapted_is_still_meta_learned():
    def outer_loss(params):
        rates = jax.tree.map(lambda _: 0.1, params["weights"])
        rates["model"]["Dense_1"] = {"kernel": 0.0, "bias": 0.0}
        fast = reference.adapted(params["weights"], SUPPORT, [rates, rates])
        return mse(network(fast, QUERY.x), QUERY.y)

    assert_matches(*build(EPISODES, inner=md.InnerLoop(2, 0.1, not_adapted="*_1")), outer_loss)
