"""The examples do what they say, and their meta-gradients are those of a plain `jax.grad` loop."""

import ast
import functools

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import KEY, ROOT, loss_and_gradient, take

import metadeconf as md
from experiments.examples import (
    in_context,
    lora_export,
    maml_plus_plus,
    navigation,
    physics,
    tagger,
)

pytestmark = pytest.mark.slow


def assert_is_plain_maml(learner, episodes, loss, state=None):
    """`loss(weights, rows)` is written out by the test, on the weights as the state holds them."""
    state, episodes = state or md.init(learner, KEY, episodes), take(episodes, slice(2))

    def one_task(weights, task):
        for _ in range(learner.inner.steps):
            gradient = jax.grad(loss)(weights, task.support)
            weights = optax.tree.add_scale(weights, -learner.inner.learning_rate, gradient)
        return loss(weights, task.query)

    plain = jax.value_and_grad(
        lambda weights: jax.vmap(one_task, (None, 0))(weights, episodes).mean()
    )
    value, gradient = loss_and_gradient(learner, state, episodes)
    expected = jax.jit(plain)(state.params["weights"])
    chex.assert_trees_all_close((value, gradient["weights"]), expected, rtol=1e-3, atol=1e-5)


def test_the_examples_use_exported_names_alone():
    for path in (ROOT / "experiments/examples").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            assert not (isinstance(node, ast.ImportFrom) and "metadeconf" in node.module)
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "md":
                assert node.attr in md.__all__


def test_maml_plus_plus():
    example, episodes = maml_plus_plus, next(maml_plus_plus.tasks(0, 2))
    learner, network = example.build(100), md.models.mlp(example.WIDTHS, batch_norm=True)
    state = md.init(learner, KEY, episodes)
    state = state.replace(
        params=optax.tree.add(
            state.params, optax.tree.scale(0.02, optax.tree.random_like(KEY, state.params))
        )
    )

    def loss(meta_params, fast, step, rows):
        layers = {f"Dense_{at}": {"kernel": fast[f"model/Dense_{at}/kernel"]} for at in (0, 1)}
        for name in ("BatchNorm_0", "BatchNorm_1"):
            layers[name] = {
                part: meta_params[f"regularizers/0/{name}/{part}"][step]
                for part in ("scale", "bias")
            }
        statistics = network.init(KEY, rows.x)["batch_stats"]
        variables = {"params": layers, "batch_stats": statistics}
        features, _ = network.apply(variables, rows.x, mutable="batch_stats")
        logits = features @ fast["head/kernel"] + fast["head/bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows.y).mean()

    def one_task(meta_params, task):
        fast = {name: meta_params[name] for name in meta_params if f"rates/{name}" in meta_params}
        total = 0
        for step in range(example.STEPS):
            slopes = jax.grad(loss, 1)(meta_params, fast, step, task.support)
            fast = {
                name: fast[name] - meta_params[f"rates/{name}"][step] * slopes[name]
                for name in fast
            }
            total += loss(meta_params, fast, step + 1, task.query) / example.STEPS
        return total

    plain = jax.jit(
        jax.grad(lambda meta_params: jax.vmap(one_task, (None, 0))(meta_params, episodes).mean())
    )
    found = md.parameters(state.replace(params=loss_and_gradient(learner, state, episodes)[1]))
    chex.assert_trees_all_close(found, plain(md.parameters(state)), rtol=1e-2, atol=1e-4)
    untrained, *trained = example.main(steps=400)
    assert min(trained) > untrained + 0.15


def test_the_tagger():
    def loss(weights, rows):
        features, head = (
            tagger.Tagger().apply({"params": weights["model"]}, rows.x),
            weights["head"],
        )
        logits = features @ head["kernel"] + head["bias"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(rows.y, 0))
        return losses.mean(where=rows.mask)

    learner = tagger.build()
    assert_is_plain_maml(learner, next(tagger.sentences(0)), loss)
    before, after = tagger.main(learner, steps=150)
    assert before < 0.5 < 0.9 < after


def test_lora_and_export(tmp_path):
    variables = lora_export.pretrained()

    def loss(weights, rows):
        params = {
            name: layer | {"kernel": layer["kernel"] + factors["down"] @ factors["up"]}
            for name, layer in variables["params"].items()
            for factors in [weights["model"][f"{name}/lora"]]
        }
        return jnp.square(lora_export.Regressor().apply({"params": params}, rows.x) - rows.y).mean()

    learner, episodes = lora_export.build(variables), next(lora_export.curves(0))
    state = md.init(learner, KEY, episodes)
    chex.assert_trees_all_equal(md.weights(learner, state), variables)
    assert_is_plain_maml(learner, episodes, loss, state)
    error, gap = lora_export.main(learner, tmp_path, steps=300)
    # The trained model misses by the variance of the lift and the gain, which is about 0.5.
    assert error < 0.1
    assert gap < 1e-5


def test_the_physics_informed_network():
    def loss(weights, rows):
        def u(t):
            return physics.Solution().apply({"params": weights["model"]}, t[None])[0, 0]

        values, slopes = jax.vmap(jax.value_and_grad(u))(rows.x)
        return jnp.square(slopes + rows.y["k"] * values[:, None] - rows.y["f"]).mean()

    learner = physics.build()
    assert_is_plain_maml(learner, next(physics.equations(0)), loss)
    random, learned = physics.main(learner, steps=400)
    assert learned < random / 5


def test_navigation():
    def with_one_key(policy, rows, key):
        return navigation.surrogate(policy, rows, KEY)

    def loss(weights, rows):
        policy = functools.partial(navigation.MeanAction().apply, {"params": weights["model"]})
        return with_one_key(policy, rows, None).mean()

    learner = navigation.build()
    fixed = md.learner(
        learner.model, md.model_objective(with_one_key), head=False, inner=learner.inner
    )
    assert_is_plain_maml(fixed, next(navigation.goals(0)), loss)
    random, before, after = navigation.main(learner, steps=300)
    assert after > max(before + 0.5, random + 0.1)


def test_the_in_context_learners_meta_gradient():
    learner, episodes = in_context.build(1), in_context.Lines(0, 9).sample(KEY, 2)
    state = md.init(learner, KEY, episodes)

    def loss(params, task):
        (x, y, *_), query = task
        scores = learner.backbone.transformer.apply(
            {"params": params}, x, y, jnp.ones(len(x)), query.x
        )
        return jnp.square(scores - query.y).mean()

    plain = jax.jit(jax.grad(lambda params: jax.vmap(loss, (None, 0))(params, episodes).mean()))
    gradient = loss_and_gradient(learner, state, episodes)[1]["parts"][0]
    chex.assert_trees_all_close(gradient, plain(state.params["parts"][0]), rtol=1e-3, atol=1e-6)


def test_an_in_context_learner_memorises_few_tasks_and_adapts_with_many():
    learner = in_context.build(400)
    verdicts = [in_context.audited(learner, count, 400).verdict for count in (2, 1024)]
    assert verdicts == ["memorized", "adapts"]
