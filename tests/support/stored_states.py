"""The learners whose states are in `tests/states_in_format_*.zip`, and how those were written.

To add the samples of a new format, run this file with the archive's path.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import metadeconf as md

KEY, STEPS = jax.random.key(0), 3
_RANDOM = np.random.default_rng(0)
_X = _RANDOM.normal(1, size=(3, 8, 2, 6)).astype("f")
_Y = _X[:, :, 0] @ _RANDOM.normal(size=(3, 6, 1)).astype("f")
EPISODES = md.Episodes(md.Rows(_X[:, :4], _Y[:, :4]), md.Rows(_X[:, 4:], _Y[:, 4:]))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(2, name="attention")(x)
        return x + nn.Dense(6, name="dense")(jnp.tanh(x)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return stack(name="blocks")(x, None)[0]


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return jnp.tanh(nn.BatchNorm(not train)(nn.Dense(4)(x)))


class Marked(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(6, 4, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.tanh(md.models.Site(name="inner")(self.norm(self.layer(x))))


def _learner(model, *regularizers, **options):
    inner = md.InnerLoop(2, 0.02)
    return md.learner(model, md.regression(), regularizers=regularizers, inner=inner, **options)


LEARNERS = {
    "lora": lambda: _learner(md.models.lora(md.models.mlp((5, 4)), 2)),
    "scanned_lora": lambda: _learner(md.models.lora(Scanned(), 2)),
    "nnx_lora_layer": lambda: _learner(nnx.LoRALinear(6, 4, lora_rank=2, rngs=nnx.Rngs(0))),
    "bfloat16": lambda: _learner(nn.Dense(4, param_dtype=jnp.bfloat16), backbone=md.meta_sgd()),
    "batch_norm": lambda: _learner(md.models.mlp((4,), batch_norm=True)),
    "norm_at_test": lambda: _learner(
        md.models.from_flax(Normed(), train=True, at_test={"train": False})
    ),
    "nnx_site": lambda: _learner(Marked(), backbone=md.cavia(3, site="features")),
}
RESUMED = ("scanned_lora", "bfloat16", "batch_norm")


def predictions(learner, state):
    support, query = jax.tree.map(lambda leaf: leaf[0], EPISODES)
    return md.predict(learner, md.adapt(learner, state, support), query.x)


def trained(learner, steps, workdir):
    return md.train(learner, [EPISODES], key=KEY, steps=steps, workdir=workdir, verbose=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, build in LEARNERS.items():
            learner, folder = build(), Path(scratch, name)
            state = trained(learner, STEPS, folder / "run" if name in RESUMED else None)
            md.save(folder / "state", state)
            np.save(folder / "predictions.npy", predictions(learner, state))
        for log in Path(scratch).rglob("tensorboard"):  # Its file is named after the machine.
            shutil.rmtree(log)
        for mark in Path(scratch).rglob("commit_success.txt"):  # It quotes the scratch folder.
            mark.write_bytes(b"")
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", scratch)
