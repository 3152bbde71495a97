"""The network of `helpers.build` and gradient descent, written without the library."""

import jax
import jax.numpy as jnp


def dense(layer, x):
    return x @ layer["kernel"] + layer["bias"].reshape(-1)


def features(weights, x):
    return jnp.tanh(dense(weights["model"]["Dense_1"], hidden(weights, x)))


def hidden(weights, x):
    return jnp.tanh(dense(weights["model"]["Dense_0"], x))


def network(weights, x):
    return dense(weights["head"], features(weights, x))


def mse(scores, y):
    return jnp.mean((scores - y) ** 2)


def cross_entropy(scores, y):
    return -jnp.mean(jax.nn.log_softmax(scores)[jnp.arange(len(y)), y])


def descend(loss, start, rates=(0.1, 0.1)):
    """Takes a step for each rate, which is a number or a tree like `start`."""
    for rate in rates:
        tree = jax.tree.map(lambda _, rate=rate: rate, start) if isinstance(rate, float) else rate
        start = jax.tree.map(lambda w, r, g: w - r * g, start, tree, jax.grad(loss)(start))
    return start


def adapted(weights, support, rates=(0.1, 0.1), loss=mse):
    return descend(lambda fast: loss(network(fast, support.x), support.y), weights, rates)
