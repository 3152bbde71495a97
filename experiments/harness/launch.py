"""Runs an experiment from its command line."""

from collections.abc import Callable, Sequence

from absl.flags import FlagValues

from experiments.harness.flags import Flags, defaults_of, define_run_flags, settings_of
from experiments.harness.learners import define_loop_flags
from experiments.harness.machine import define_machine_flags, start_jax
from experiments.harness.methods import define_method_flags
from experiments.harness.run import Benchmark, run
from metadeconf.base.errors import short_errors
from metadeconf.base.files import local_path
from metadeconf.data.cache import digest
from metadeconf.training.loop import Schedule
from metadeconf.training.workdir import Workdir


def all_flags(name: str, define_own: Callable[[Flags], None]) -> Flags:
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
) -> None:
    with short_errors():
        flags = all_flags(name, define_flags).parse(arguments, usage)
        settings = {"experiment": name, **settings_of(flags)}
        defaults = defaults_of(flags)
        # Leaving defaults out keeps the name when a release adds a flag.
        chosen = {flag: value for flag, value in settings.items() if value != defaults.get(flag)}
        path = local_path(flags.workdir or f"runs/{name}-{digest(chosen)[:8]}")
        workdir = Workdir(path, settings)
        start_jax(flags)
        run(
            build(flags),
            Schedule(flags.steps, flags.task_batch, flags.validate_every),
            workdir,
            seed=flags.seed,
            validation_tasks=flags.validation_tasks,
            test_tasks=flags.test_tasks,
            test_last=flags.test_last,
        )
