"""Adapts a trained Linen model through LoRA, and runs the result without this library.

python -m experiments.examples.lora_export

Writing an exported function needs the package flatbuffers.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn

import metadeconf as md

# The model is pretrained and exported at these inputs.
GRID = np.linspace(-2, 2, 50, dtype=np.float32)[:, None]
# Another process runs this script, which never imports the library.
ELSEWHERE = """
import sys, jax, numpy as np
function = jax.export.deserialize(bytearray(open("adapted.bin", "rb").read()))
np.save("served.npy", function.call(np.load("x.npy")))
assert "metadeconf" not in sys.modules
"""


class Regressor(nn.Module):
    """An ordinary Flax network, which knows nothing of meta-learning."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.tanh(nn.Dense(24)(nn.tanh(nn.Dense(24)(x))))
        return nn.Dense(1, name="output")(x)


def pretrained() -> Any:
    """Returns the network's variables after ordinary Flax training on one curve, sin(x)."""
    optimizer, variables = optax.adam(1e-2), jax.jit(Regressor().init)(jax.random.key(0), GRID)

    def step(_: int, carry: Any) -> Any:
        gradient = jax.grad(
            lambda v: optax.l2_loss(Regressor().apply(v, GRID), np.sin(GRID)).mean()
        )
        updates, optimizer_state = optimizer.update(gradient(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), optimizer_state

    return jax.lax.fori_loop(0, 300, step, (variables, optimizer.init(variables)))[0]


def curves(seed: int, tasks: int = 8) -> Iterator[md.Episodes]:
    """Yields batches of tasks, each of which stretches and lifts sin(x)."""
    random = np.random.default_rng(seed)
    while True:
        x = random.uniform(-2, 2, (tasks, 20, 1)).astype(np.float32)
        gain, lift = random.uniform(-1, 1, (2, tasks, 1, 1)).astype(np.float32)
        y = (1 + gain) * np.sin(x) + lift
        yield md.Episodes(md.Rows(x[:, :10], y[:, :10]), md.Rows(x[:, 10:], y[:, 10:]))


def build(variables: Any) -> md.Learner:
    """Returns a learner that adapts the pretrained network through LoRA of rank 2."""
    model = md.models.lora(md.models.from_flax(Regressor(), variables=variables), rank=2)
    inner = md.InnerLoop(steps=2, learning_rate=0.1)
    return md.learner(model, md.regression(), head=False, inner=inner, optimizer=optax.adam(3e-3))


def main(learner: md.Learner, folder: Path, steps: int = 600) -> tuple[float, float]:
    """Meta-trains, adapts to one task, exports the result, and runs it in another process.

    Returns the error on new tasks, and the largest gap between the export and `md.predict`.
    """
    state = md.train(learner, curves(0), key=jax.random.key(0), steps=steps)
    new = next(curves(1, tasks=100))
    error = md.evaluate(learner, state, new)
    adapted = md.adapt(learner, state, jax.tree.map(lambda leaf: leaf[0], new.support))

    variables = md.weights(learner, adapted)  # The module's own tree, with LoRA merged in.
    exported = jax.export.export(jax.jit(lambda x: Regressor().apply(variables, x)))(GRID)
    (folder / "adapted.bin").write_bytes(exported.serialize())
    np.save(folder / "x.npy", GRID)
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=folder, check=True)

    gap = float(np.abs(np.load(folder / "served.npy") - md.predict(learner, adapted, GRID)).max())
    print(f"MSE on new tasks: {error}. The exported model differs from md.predict by {gap:.1g}.")
    return error.mean, gap


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(build(pretrained()), Path(scratch))
