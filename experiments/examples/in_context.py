"""An in-context learner memorises few tasks, and learns to regress from many.

python -m experiments.examples.in_context [PLOT.png]

The tasks are linear regressions, as in Raventós et al., "Pretraining task diversity and the
emergence of non-Bayesian in-context learning for regression" (NeurIPS 2023).
"""

import dataclasses
import functools
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

import metadeconf as md

# These sizes are small enough for a CPU.
INPUTS, SHOTS, QUERIES = 6, 12, 12
# The learner is trained on a pool of each of these sizes in turn.
TASK_COUNTS = (2, 4, 8, 16, 32, 128, 1024)


class Lines(md.data.Sampler):
    """Draws from `count` linear tasks, whose slopes follow from `seed` and the task's number."""

    seed: int
    count: int

    traceable = True

    @functools.partial(jax.jit, static_argnames="tasks")
    def sample(self, key: jax.Array, tasks: int) -> md.Episodes:
        pick_key, row_key = jax.random.split(key)
        numbers = jax.random.randint(pick_key, (tasks,), 0, self.count)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(self.seed), numbers)
        slopes = jax.vmap(lambda key: jax.random.ball(key, INPUTS)[:, None])(keys)
        x = jax.random.normal(row_key, (tasks, SHOTS + QUERIES, INPUTS))
        y = x @ slopes
        return md.Episodes(md.Rows(x[:, :SHOTS], y[:, :SHOTS]), md.Rows(x[:, SHOTS:], y[:, SHOTS:]))


@dataclasses.dataclass(frozen=True)
class ShuffleColumns(md.Regularizer):
    """A custom regularizer that permutes each training task's columns and flips their signs."""

    def rewrite_task(self, key: jax.Array, task: md.Episodes) -> md.Episodes:
        order_key, sign_key = jax.random.split(key)
        order = jax.random.permutation(order_key, INPUTS)
        signs = jax.random.rademacher(sign_key, (INPUTS,), jnp.float32)
        return md.Episodes(*(rows._replace(x=rows.x[:, order] * signs) for rows in task))


def build(steps: int, *cures: md.Regularizer) -> md.Learner:
    """Returns a small in-context learner with the given regularizers, for `steps` outer steps."""
    return md.learner(
        md.models.mlp(()),  # The transformer reads the inputs themselves.
        md.regression(),
        backbone=md.in_context(width=24, layers=2, heads=2),
        regularizers=cures,
        optimizer=optax.adam(optax.cosine_decay_schedule(1e-2, steps)),
    )


def audited(learner: md.Learner, count: int, steps: int) -> md.Report:
    """Trains on a pool of `count` tasks, and returns the memorization report."""
    key, known, new = jax.random.key(0), Lines(0, count), Lines(1, 10**6)
    state = md.train(learner, known, key=key, steps=steps)
    return md.memorization_report(learner, state, key, known.sample(key, 200), new.sample(key, 200))


def main(path: str, counts: Sequence[int] = TASK_COUNTS, steps: int = 2000) -> None:
    """Plots the errors against the pool's size, with and without the regularizer."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, cures in (("no cure", ()), ("columns shuffled", (ShuffleColumns(),))):
        learner = build(steps, *cures)
        reports = [audited(learner, count, steps) for count in counts]
        for count, report in zip(counts, reports, strict=True):
            print(f"{name}, {count} tasks: MSE {report.test.after} on new ones; {report.verdict}.")
        new, known = (
            [getattr(report, split).after.mean for report in reports] for split in ("test", "train")
        )
        (line,) = axes.plot(counts, new, "o-", label=f"{name}, on new tasks")
        axes.plot(counts, known, ":", color=line.get_color(), label=f"{name}, on training tasks")
        memorized = [report.verdict == "memorized" for report in reports]
        marked = [
            pair
            for pair, mark in zip(zip(counts, new, strict=True), memorized, strict=True)
            if mark
        ]
        if marked:
            axes.plot(*zip(*marked, strict=True), "kx", markersize=11, label="audited as memorized")
    axes.set(xscale="log", xlabel="training tasks", ylabel="mean squared error")
    axes.legend()
    figure.savefig(path, dpi=110)
    print(f"Wrote {path}.")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "in_context.png")
