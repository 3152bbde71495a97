"""Times an experiment's sampling beside its whole training step. Keep the machine idle meanwhile.

python -m experiments.sampling EXPERIMENT [its flags]
"""

import functools
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax

import metadeconf as md
from experiments.harness.flags import experiment_named
from experiments.harness.launch import all_flags
from experiments.harness.machine import start_jax
from metadeconf._engine.speed.devices import copied_to
from metadeconf.tools import short_errors

# The median is over this many calls, which is a rule of thumb.
_REPEATS = 9


def median_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the median time of a JAX function, after a first call that compiles it."""

    def call() -> None:
        jax.block_until_ready(function(*arguments))

    call()  # Compiles it.
    return statistics.median(timeit.repeat(call, number=1, repeat=_REPEATS))


def main(arguments: Sequence[str]) -> None:
    """Prints the time to sample a batch, and its share of a whole training step."""
    name, *experiment_arguments = arguments or [""]
    with short_errors():
        experiment = experiment_named(name)
        flags = all_flags(name, experiment.define_flags).parse(experiment_arguments, __doc__)
        start_jax(flags)
        benchmark = experiment.build(flags)
    key, learner, tasks = jax.random.key(0), benchmark.learner, flags.task_batch

    def step(sampler: md.data.Sampler, state: md.State, key: jax.Array) -> Any:
        take_step = functools.partial(md.meta_step, learner, state, key)
        return sampler.on_batch(take_step, key, tasks, learner.devices)

    state = md.init(learner, key, benchmark.train.sample(key, tasks))
    sampling = median_seconds(benchmark.train.sample, key, tasks)
    whole = median_seconds(jax.jit(step), copied_to(learner.devices, benchmark.train), state, key)
    print(
        f"Sampling: {sampling * 1e3:.2f} ms of a {whole * 1e3:.1f} ms step, {sampling / whole:.1%}."
    )
