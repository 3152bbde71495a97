"""MAML++ (Antoniou et al., "How to train your MAML", ICLR 2019), with all six of its changes.

python -m experiments.examples.maml_plus_plus

A task has five classes with new centres in four of its 20 inputs. The other inputs are noise.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metadeconf as md

# These are the classes in a task, the inner steps, and the hidden layers' widths.
WAYS, STEPS, WIDTHS = 5, 3, (32, 32)


@dataclasses.dataclass(frozen=True)
class PerStepNorm(md.Regularizer):
    """Gives each batch norm layer its own scale and bias after each number of inner steps."""

    def init(self, key: jax.Array, layout: md.Layout) -> Any:
        layers = layout.weights["model"]
        norms = {name: layers[name] for name in layers if name.startswith("BatchNorm")}
        return jax.tree.map(lambda weight: jnp.tile(weight, (STEPS + 1, 1)), norms)

    def not_adapted(self, params: Any) -> list[str]:
        return [f"model/{name}" for name in params]

    def at_weights(self, params: Any, weights: Any, context: md.Pass) -> Any:
        step = jnp.minimum(context.step, STEPS)
        norms = jax.tree.map(lambda stack: stack[step], params)
        return weights | {"model": weights["model"] | norms}


def build(steps: int, first_order: bool = False, running_averages: bool = True) -> md.Learner:
    """Returns the MAML++ learner for a run of `steps` outer steps."""
    inner = md.InnerLoop(  # The step weights are those of the multi-step loss.
        STEPS,
        0.1,
        step_weights=md.annealed_weights(steps // 2, last_step_only_after=True),
        learn_rates=True,  # A rate for each layer and step.
        first_order=first_order,
    )
    return md.learner(
        md.models.mlp(WIDTHS, batch_norm=True),
        md.classification(WAYS),
        regularizers=PerStepNorm(),
        inner=inner,
        optimizer=optax.adam(optax.cosine_decay_schedule(0.01, steps)),
        transductive=True,
        running_averages=running_averages,  # Training keeps a set of those for each step.
    )


def tasks(seed: int, count: int = 8) -> Iterator[md.Episodes]:
    """Yields batches of 5-way 2-shot tasks."""
    random, y = np.random.default_rng(seed), np.tile(np.arange(WAYS), (count, 4))
    while True:
        centres = 2 * random.normal(size=(count, WAYS, 4))
        x = random.normal(size=(count, 4 * WAYS, 20)) * np.repeat([0.5, 2], [4, 16])
        x[..., :4] += np.tile(centres, (1, 4, 1))
        yield md.Episodes(md.Rows(x[:, :10], y[:, :10]), md.Rows(x[:, 10:], y[:, 10:]))


def main(steps: int = 2000) -> tuple[float, ...]:
    """Returns the accuracy before training, and after it under the two protocols of batch norm."""
    key, new, learner = jax.random.key(0), next(tasks(1, 300)), build(steps)
    first = md.init(learner, key, new)
    # The meta-gradient is of first order for the first third of the run.
    early = md.train(build(steps, True), tasks(0), key=key, steps=steps // 3, state=first)
    state = md.train(learner, tasks(2), key=key, steps=steps, state=early)
    scores = {
        "untrained": md.evaluate(learner, first, new),
        "with running averages": md.evaluate(learner, state, new),
        "with batch statistics": md.evaluate(build(steps, running_averages=False), state, new),
    }
    for name, score in scores.items():
        print(f"Accuracy on new tasks, {name}: {score}")
    print("The head's learned rates:", md.parameters(state)["rates/head/kernel"].round(2))
    return tuple(score.mean for score in scores.values())


if __name__ == "__main__":
    main()
