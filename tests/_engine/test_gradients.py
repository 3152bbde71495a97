"""The meta-gradient, against routes that do not use the library's derivatives."""

import chex
import jax
import numpy as np
import optax
import pytest
from helpers import KEY, head_of, in_float64, loss_and_gradient, make_episodes, take

import metadeconf as md

pytestmark = pytest.mark.usefixtures("float64")


def closed_form(theta, episodes, rates, weights, first_order):
    """A linear model's inner step is affine, so its Jacobian is a product of I - αH."""
    losses, gradients = [], []
    for index in range(len(episodes.support.x)):
        support, query = take(episodes, index)
        xs, xq = (np.c_[rows.x, np.ones(len(rows.x))] for rows in (support, query))
        hessian = 2 * xs.T @ xs / support.y.size
        phi, jacobian, loss, gradient = theta, np.eye(len(theta)), 0, 0
        for weight in weights:
            phi = phi - rates * (hessian @ phi - 2 * xs.T @ support.y / support.y.size)
            if not first_order:
                jacobian = (np.eye(len(theta)) - rates * hessian) @ jacobian
            residual = xq @ phi - query.y
            loss += weight * np.mean(residual**2)
            gradient += weight * jacobian.T @ (2 * xq.T @ residual / query.y.size)
        losses.append(loss)
        gradients.append(gradient)
    return np.mean(losses), np.mean(gradients, axis=0)


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize(("targets", "step_weights"), [(1, None), (2, (0.5, 0.2, 0.3))])
def test_linear_model_matches_the_closed_form(first_order, targets, step_weights):
    episodes = make_episodes(targets=targets, dtype="f8")
    inner = md.InnerLoop(3, 0.1, first_order=first_order, step_weights=step_weights)
    learner = md.learner(md.models.mlp(()), md.regression(), inner=inner, optimizer=optax.sgd(1.0))
    state = md.init(learner, KEY, episodes)
    theta = np.vstack(head_of(state))
    loss, gradient = closed_form(theta, episodes, 0.1, step_weights or (0, 0, 1), first_order)

    found_loss, found = loss_and_gradient(learner, state, episodes)
    np.testing.assert_allclose(found_loss, loss, rtol=1e-12)
    np.testing.assert_allclose(np.vstack(head_of(state.replace(params=found))), gradient, 1e-10)

    stepped, info = md.meta_step(learner, state, KEY, episodes)
    np.testing.assert_allclose(theta - np.vstack(head_of(stepped)), gradient, rtol=1e-10)
    np.testing.assert_allclose(info.loss, loss, rtol=1e-12)
    np.testing.assert_allclose(info.gradient_norm, np.linalg.norm(gradient), rtol=1e-10)


NETWORKS = {
    "mlp": (md.models.mlp((6, 5), first_bias_range=1.0), (3,), False),
    "mlp_batch_norm": (md.models.mlp((6, 5), batch_norm=True), (3,), False),
    "strided": (md.models.convnet(3, downsample="stride"), (18, 18, 1), True),
    "pooled": (md.models.convnet(3, downsample="pool"), (17, 17, 2), True),
    "unpooled": (md.models.convnet(3, downsample="none"), (5, 5, 1), True),
    "deep": (md.models.encoder_decoder(2), (8, 8, 1), True),
}


def ravel(tree):
    """Joins the leaves in NumPy, since `ravel_pytree` compiles programs for each new tree."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])


def unravel(flat, like):
    numbers = iter(flat)
    return jax.tree.map(
        lambda leaf: np.fromiter(numbers, float, leaf.size).reshape(leaf.shape), like
    )


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_each_network_matches_finite_differences(name):
    model, row, transductive = NETWORKS[name]
    episodes = make_episodes(tasks=1, row=row, ways=3, bins=2, dtype="f8")
    learner = md.learner(
        model,
        md.classification(3),
        regularizers=(md.query_dropout(0.2), md.bins(2, weight=0.5)),
        inner=md.InnerLoop(2, 0.1, step_weights=(0.3, 0.7)),
        optimizer=optax.sgd(1.0),
        transductive=transductive,
    )
    state = in_float64(jax.device_get(md.init(learner, KEY, episodes)))
    flat = ravel(state.params)
    generator = np.random.default_rng(0)
    # Biases of exactly 0 would put some ReLUs on their kinks.
    flat += 0.01 * generator.normal(size=flat.shape)

    def step_from(flat):
        return md.meta_step(
            learner, state.replace(params=unravel(flat, state.params)), KEY, episodes
        )

    gradient = flat - ravel(step_from(flat)[0].params)
    for direction in generator.normal(size=(3, len(flat))):
        shift = 1e-7 * direction / np.linalg.norm(direction)
        change = (step_from(flat + shift)[1].loss - step_from(flat - shift)[1].loss) / 2
        np.testing.assert_allclose(gradient @ shift, change, rtol=1e-5)


def test_rematerialisation_keeps_the_gradient():
    episodes = make_episodes(dtype="f8")
    plain, remat = (
        md.learner(
            md.models.mlp((5,)),
            md.regression(),
            regularizers=md.query_dropout(0.3),
            inner=md.InnerLoop(2, 0.1, step_weights=(0.5, 0.5), remat=remat),
        )
        for remat in (False, True)
    )
    state = in_float64(md.init(plain, KEY, episodes))
    chex.assert_trees_all_close(
        loss_and_gradient(plain, state, episodes),
        loss_and_gradient(remat, state, episodes),
        rtol=1e-10,
    )
