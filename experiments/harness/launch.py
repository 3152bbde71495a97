"""Runs an experiment from its command line."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from absl.flags import FlagValues

from experiments.harness.flags import Flags, defaults_of, define_run_flags, settings_of
from experiments.harness.learners import define_loop_flags
from experiments.harness.machine import define_machine_flags, start_jax
from experiments.harness.methods import define_method_flags
from experiments.harness.run import Benchmark, run
from metadeconf.base.files import local_path
from metadeconf.tools import digest, short_errors
from metadeconf.training.loop import Schedule
from metadeconf.training.workdir import Workdir

# A conductor calls its last argument, which does the run, and returns the text to print at the end.
Conductor = Callable[[FlagValues, Benchmark, Path, Callable[[], str]], str]


def all_flags(name: str, define_own: Callable[[Flags], None]) -> Flags:
    """Defines the flags that all experiments share, and then the experiment's own."""
    definitions = Flags(name)
    shared = (define_run_flags, define_machine_flags, define_method_flags, define_loop_flags)
    for define in (*shared, define_own):
        define(definitions)
    return definitions


def launch(
    name: str,
    usage: str,
    define_flags: Callable[[Flags], None],
    build: Callable[[FlagValues], Benchmark],
    arguments: Sequence[str],
    conduct: Conductor = lambda flags, benchmark, folder, train: train(),
) -> None:
    """Parses an experiment's command line, builds its benchmark, runs it, and prints the result.

    `conduct` wraps the run, so that an experiment can do other work beside it.
    """
    with short_errors():
        flags = all_flags(name, define_flags).parse(arguments, usage)
        settings = {"experiment": name, **settings_of(flags)}
        defaults = defaults_of(flags)
        # Leaving defaults out keeps the name when a release adds a flag.
        chosen = {flag: value for flag, value in settings.items() if value != defaults.get(flag)}
        path = local_path(flags.workdir or f"runs/{name}-{digest(chosen)[:8]}")
        workdir = Workdir(path, settings)
        start_jax(flags)
        benchmark = build(flags)
        train = functools.partial(
            run,
            benchmark,
            Schedule(flags.steps, flags.task_batch, flags.validate_every),
            workdir,
            seed=flags.seed,
            validation_tasks=flags.validation_tasks,
            test_tasks=flags.test_tasks,
            test_last=flags.test_last,
            track=flags.track,
            initializer=flags.initializer,
        )
        if text := conduct(flags, benchmark, workdir.path, train):
            print(f"\n{text}")
