"""Shows how a step's work and memory fall on meshes of simulated CPU devices.

python -m experiments.sharding

The figures are the compiler's, for one device, as shares of the step on a single device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import metadeconf as md
from experiments.harness.flags import Flags
from metadeconf.tools import aligned, short_errors

# The devices along the axis of tasks, and along that of weights.
MESHES = ((4, 1), (8, 1), (1, 4), (2, 2), (4, 2))
# The number of tasks and the width divide evenly among the devices of every mesh.
_TASKS, _ROWS, _WIDTH = 32, 8, 128


class Network(nn.Module):
    """A network with a wide hidden layer, whose units are sharded along the axis "weights"."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width, axes in ((4 * _WIDTH, (None, "weights")), (_WIDTH, ("weights", None))):
            draw = nn.with_partitioning(nn.initializers.lecun_normal(), axes)
            x = nn.tanh(nn.Dense(width, kernel_init=draw)(x))
        return x


class Measured(NamedTuple):
    """Holds one device's operations and bytes in a step, and the step's results as one vector."""

    work: float
    memory: int
    results: np.ndarray


def measure(learner: md.Learner, episodes: md.Episodes) -> Measured:
    """Compiles and runs one outer step on the current mesh, and returns its costs and results."""
    key = jax.random.key(0)
    state = md.init(learner, key, episodes)
    step = jax.jit(lambda *given: md.meta_step(learner, *given))
    compiled: Any = step.lower(state, key, episodes).compile()
    stepped, info = compiled(state, key, episodes)
    results = jax.tree.leaves((stepped.params, info, md.evaluate(learner, stepped, episodes).mean))
    sizes = compiled.memory_analysis()
    memory = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes
    flat = np.concatenate([np.asarray(result).ravel() for result in results])
    return Measured(compiled.cost_analysis()["flops"], memory, flat)


def main(arguments: Sequence[str]) -> None:
    """Prints each mesh's work and memory, and how far its results are from a single device's."""
    with short_errors():
        Flags("sharding").parse(arguments, __doc__)
    jax.config.update("jax_num_cpu_devices", 8)
    x = np.random.default_rng(0).standard_normal((2, _TASKS, _ROWS, _WIDTH), np.float32)
    episodes = md.Episodes._make(md.Rows(side, side[..., :1] ** 2) for side in x)
    inner, optimizer = md.InnerLoop(2, 0.01), optax.sgd(0.1, momentum=0.9)
    learner = md.learner(Network(), md.regression(), inner=inner, optimizer=optimizer)
    with jax.default_device(jax.devices("cpu")[0]):
        alone = measure(learner, episodes)
    lines = [["axes", "tasks × weights", "work", "memory", "largest difference"]]
    for kind in (AxisType.Explicit, AxisType.Auto):
        for shape in MESHES:
            names = ("tasks", "weights")
            mesh = jax.make_mesh(shape, names, (kind, kind), devices=jax.devices("cpu"))
            with jax.set_mesh(mesh):
                placed = jax.device_put(episodes, NamedSharding(mesh, PartitionSpec("tasks")))
                found = measure(learner, placed)
            shares = found.work / alone.work, found.memory / alone.memory
            difference = np.abs(found.results - alone.results).max()
            cells = [f"{share:.2f}" for share in shares]
            lines.append([kind.name.lower(), "{} × {}".format(*shape), *cells, f"{difference:.0e}"])
    print(aligned(lines))
