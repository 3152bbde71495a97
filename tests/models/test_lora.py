"""LoRA gives each layer its own change, and keeps the factors apart without changing the result."""

import functools
import json

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from helpers import KEY, make_episodes, take

import metadeconf as md
from metadeconf.base.weight_names import by_name
from metadeconf.training.storage import read_arrays

EPISODES = make_episodes(tasks=2, row=(3, 6))
TASK, LAYERS, RANK = take(EPISODES, 0), 5, 2


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(2, qkv_features=8, name="attention")(nn.RMSNorm()(x))
        return x + nn.Dense(6, name="dense")(jnp.tanh(x)), None


class Scanned(nn.Module):
    axis: int = 0

    @nn.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": self.axis}, "split_rngs": {"params": True}}
        return nn.scan(nn.remat(Block), length=LAYERS, **options)(name="blocks")(x, None)[0]


class Ensemble(nn.Module):
    axis: int = 0

    @nn.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": self.axis}, "split_rngs": {"params": True}}
        members = nn.vmap(nn.Dense, in_axes=None, axis_size=LAYERS, **options)
        return jnp.tanh(members(LAYERS, name="dense")(x)).mean(0)


class Tied(nn.Module):
    @nn.compact
    def __call__(self, x):
        layer = nn.Dense(4, name="dense")
        return jnp.tanh(layer(x)) @ layer.variables["params"]["kernel"].T


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.WeightNorm(nn.Dense(4, name="dense"))(x)


class Scaled(nn.Module):
    @nn.compact
    def __call__(self, x):
        def product(*given, **options):
            return jax.lax.dot_general(*given, **options) / 3

        return nn.Dense(4, dot_general=product, name="dense")(x)


class Summing(nn.Module):
    @nn.compact
    def __call__(self, x):
        heads = jnp.tanh(nn.Einsum((6, 3, 4), "rtd,dhk->rhtk", name="dense")(x))
        return nn.Einsum((3, 4, 5), name="out")(heads, "rhtk,hkd->rtd")


class NnxSumming(nnx.Module):
    def __init__(self):
        self.dense = nnx.Einsum("...d,dhk->...hk", (6, 3, 4), (3, 4), rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.dense(x)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 6, decode=False, keep_rngs=False, rngs=rngs)
        self.dense = nnx.Linear(6, 6, rngs=rngs)

    def __call__(self, x):
        return x + self.dense(jnp.tanh(x + self.attention(x)))


class NnxScanned(nnx.Module):
    def __init__(self):
        keys = jax.random.split(KEY, LAYERS)
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(keys)

    def __call__(self, x):
        run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return run(x, self.blocks)


def stacked_equinox():
    def layer(key):
        return eqx.nn.LayerNorm(6), eqx.nn.Linear(6, 6, key=key)

    def apply(stack, x):
        def block(x, pair):
            return x + jnp.vectorize(lambda row: pair[1](pair[0](row)), signature="(n)->(n)")(
                x
            ), None

        return jax.lax.scan(block, x, stack)[0]

    return lambda key, x: jax.vmap(layer)(jax.random.split(key, LAYERS)), apply


def run_alone(model, weights, x):
    if isinstance(model, nnx.Module):
        nnx.update(model := nnx.clone(model), weights)
        return model(x)
    return model.apply(weights, x) if isinstance(model, nn.Module) else model[1](weights, x)


def adapters(model):
    learner = md.learner(md.models.lora(model, RANK), md.regression(), inner=md.InnerLoop(2, 0.02))
    return learner, md.init(learner, KEY, EPISODES)


def forms_a_kernel_for_each_task(learner, state):
    text = jax.jit(md.meta_step, static_argnums=0).lower(learner, state, KEY, EPISODES).as_text()
    kernels = [leaf for name, leaf in by_name(state.constants).items() if "dense/kernel" in name]
    return any(f"<2x{'x'.join(map(str, kernel.shape))}xf32>" in text for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "stacked", "count", "is_apart"),
    [
        (Scanned, True, 5, True),
        pytest.param(lambda: Scanned(axis=1), True, 5, True, marks=pytest.mark.slow),
        (Ensemble, True, 1, True),
        (NnxScanned, True, 5, True),
        (stacked_equinox, True, 1, None),
        (lambda: Ensemble(axis=-1), True, 1, False),
        (Summing, False, 2, True),
        (NnxSumming, False, 1, True),
        (Scaled, False, 1, False),
        (Tied, False, 1, False),
        (Normalised, False, 1, False),
    ],
)
def test_each_layer_has_its_own_factors_and_merging_them_changes_nothing(
    build, stacked, count, is_apart
):
    learner, state = adapters(model := build())
    ups = [leaf for name, leaf in md.parameters(state).items() if name.endswith("lora/up")]
    assert [leaf.shape[:-1] for leaf in ups] == [(LAYERS, RANK) if stacked else (RANK,)] * count
    adapted = md.adapt(learner, state, TASK.support)
    moved = [leaf for name, leaf in adapted.fast.items() if name.endswith("lora/up")]
    assert all(np.abs(leaf).max(axis=(-2, -1)).min() > 0 for leaf in moved)
    head = jax.device_get(md.weights(learner, adapted, "head"))
    run = jax.jit(functools.partial(run_alone, model))
    features = np.asarray(run(md.weights(learner, adapted), TASK.query.x))
    expected = features.reshape(len(features), -1) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(md.predict(learner, adapted, TASK.query.x), expected, 1e-4, 1e-4)
    assert is_apart is None or forms_a_kernel_for_each_task(learner, state) != is_apart


def test_the_meta_gradient_is_that_of_merged_kernels():
    """A pair has no layers that could take factors, so it gets the merged kernels."""
    module = md.models.mlp((5, 4), activation=jnp.tanh)
    variables = module.init(KEY, TASK.support.x)
    pair = lambda *_: variables["params"], lambda params, x: module.apply({"params": params}, x)
    steps = []
    for learner, state in map(adapters, (module.bind(variables), pair)):
        for _ in range(2):  # The first factor has no gradient while the second is 0.
            state, info = md.meta_step(learner, state, KEY, EPISODES)
        steps.append((md.parameters(state), info))
    chex.assert_trees_all_close(*steps, rtol=1e-4, atol=1e-6)


def test_an_nnx_modules_own_adapters_are_all_that_it_trains():
    module = nnx.LoRALinear(6, 4, lora_rank=RANK, rngs=nnx.Rngs(0))

    def names(model):
        state = md.init(md.learner(model, md.regression()), KEY, EPISODES)
        return {name for name in md.parameters(state) if name.startswith("model")}

    assert names(module) == {"model/lora/lora_a", "model/lora/lora_b"}
    assert names(md.models.from_flax(module, wrt=nnx.Param)) - names(module) == {
        "model/kernel",
        "model/bias",
    }
    with pytest.raises(md.InputError, match="selects none"):
        md.models.from_flax(module, wrt=nnx.PathContains("absent"))


def test_a_base_is_neither_copied_by_a_step_nor_stored_unless_it_must_be(tmp_path):
    module = nn.Dense(4)
    bases = [module.bind(module.init(jax.random.key(seed), TASK.support.x)) for seed in (0, 1)]
    learner, state = adapters(bases[0])
    stepped, _ = md.meta_step(learner, state, KEY, EPISODES)
    assert all(
        jax.tree.leaves(jax.tree.map(lambda a, b: a is b, stepped.constants, state.constants))
    )
    assert jax.tree.leaves(stepped.constants)[0].unsafe_buffer_pointer() in {
        leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(bases[0].variables)
    }
    md.save(tmp_path / "alone", stepped, learner=learner)
    assert not [name for name in read_arrays(tmp_path / "alone") if "constants" in name]
    chex.assert_trees_all_equal(md.load(tmp_path / "alone", learner), stepped)
    with pytest.raises(md.InputError, match="same pretrained model"):
        md.load(tmp_path / "alone", adapters(bases[1])[0])

    drawn, state = adapters(module)  # No learner could give this base back.
    md.save(tmp_path / "drawn", state, learner=drawn)
    chex.assert_trees_all_equal(md.load(tmp_path / "drawn", drawn), state)

    for steps in (1, 2):
        resumed = md.train(learner, [EPISODES], key=KEY, steps=steps, workdir=tmp_path / "run")
    chex.assert_trees_all_equal(resumed, md.train(learner, [EPISODES], key=KEY, steps=2))
    record = json.loads((tmp_path / "run/checkpoints/2/record/metadata").read_text())
    assert len(record["left_out"]["names"]) == 4
