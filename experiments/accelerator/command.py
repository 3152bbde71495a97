"""Checks and times the library on a GPU, in short stages, the most informative first.

python -m experiments.accelerator --out=gpu

Each result is kept as it comes, and the same command then does only what is missing or has failed.
Run from a clone, it needs only jax, flax, optax, chex and, for the peers, torch. The stages that
need more, resuming and fit, are skipped with a note if a package is missing.
"""

import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl.flags import FlagValues

from experiments.accelerator import device_checks
from experiments.accelerator.device_checks import Check
from experiments.harness.flags import Flags
from experiments.harness.machine import share_gpus
from experiments.speed import interleaving
from experiments.speed.contenders import PYTORCH_PEERS, installed
from experiments.speed.workloads import AT_PAPER_BATCHES, WORKLOADS, Workload
from metadeconf.base.files import read_manifest
from metadeconf.tools import cores, disk_errors, require, require_choice, short_errors, write_json

_FORMAT = 1  # The version of the stages' JSON files.
# How long a contender is timed in each round. It is a rule of thumb that keeps a stage short.
_SECONDS_PER_TURN = 0.2
# The last two check the library's defaults against the alternatives: adapting tasks one after
# another, and XLA's convolution.
_CONTENDERS = (
    "metadeconf",
    "default_settings",
    *PYTORCH_PEERS,
    "one_task_at_a_time",
    "lax_convolution",
)


class Timing(NamedTuple):
    """A stage that times each of the contenders on each of the workloads."""

    workloads: Mapping[str, Workload]
    contenders: Sequence[str]


# A stage is either a `Timing` or a function that returns its checks by name.
STAGES: dict[str, Any] = {
    "core": device_checks.core,
    "precision": device_checks.precision,
    "task_prior": device_checks.task_prior,
    "resuming": device_checks.resuming,
    "speed": Timing(WORKLOADS, _CONTENDERS),
    "speed_paper_batches": Timing(
        {
            label: workload
            for label, workload in AT_PAPER_BATCHES.items()
            if workload != WORKLOADS[label]
        },
        _CONTENDERS,
    ),
    "fit": device_checks.fit,
}


class Record:
    """The results of one stage so far, saved to a JSON file so that a later run can resume.

    Results from another kind of device or another version of JAX are refused.
    """

    def __init__(self, folder: Path, stage: str) -> None:
        self._path = folder / "stages" / f"{stage}.json"
        self._machine = f"{jax.devices()[0].device_kind} with jax {jax.__version__}"
        self.results: dict[str, Any] = {}
        if self._path.exists():
            machine, self.results = read_manifest(self._path, _FORMAT, "machine", "results")
            require(
                machine == self._machine,
                f"{folder} holds results from {machine}, and this is {self._machine}; choose "
                "another --out.",
            )

    def add(self, name: str, result: Any) -> None:
        """Records a result, and rewrites the file at once."""
        self.results[name] = result
        content = {"format_version": _FORMAT, "machine": self._machine, "results": self.results}
        write_json(self._path, content)


def check(checks: Mapping[str, Check], record: Record) -> list[str]:
    """Runs the checks that have not passed yet, prints them all, and returns those that failed."""
    failed = []
    with ThreadPoolExecutor(cores()) as pool:  # Nearly all of their time goes into compiling.
        due = [name for name in checks if name not in record.results]
        started = {name: pool.submit(checks[name].measure) for name in due}
        for name, (_, limit) in checks.items():
            try:
                figure = started[name].result() if name in started else record.results[name]
            except ModuleNotFoundError as error:
                print(f"{name}: skipped, since {error.name} is not installed.", flush=True)
                continue
            except Exception:  # A crash fails this check, and the others go on.
                traceback.print_exc()
                figure = float("nan")
            print(f"{name}: {figure:.1e}, where the limit is {limit:g}", flush=True)
            if figure <= limit:
                record.add(name, figure)
            else:
                failed.append(name)
    return failed


def time_steps(timing: Timing, record: Record, rounds: int, medians_path: Path) -> None:
    """Times the workloads that have fewer than `rounds` rounds on record, and prints all times.

    The medians over the rounds are written to `medians_path`.
    """
    due = {
        label: workload
        for label, workload in timing.workloads.items()
        if len(record.results.get(label, {}).get("metadeconf", [])) < rounds
    }
    names = installed(timing.contenders) if due else []
    for label, times in interleaving.time_workloads(due, names, rounds, _SECONDS_PER_TURN):
        record.add(label, interleaving.rounds_of(times))
        print(f"{label} is timed.", flush=True)
    write_json(medians_path, interleaving.medians_of(record.results))
    print(interleaving.table(record.results), flush=True)


def climb(flags: FlagValues) -> None:
    """Runs the chosen stages in order, and raises at the end if any check has failed.

    After a failure, the remaining checks still run, but the timing stages are skipped.
    """
    failed: list[str] = []
    for name, stage in STAGES.items():
        is_timing = isinstance(stage, Timing)
        if name not in flags.stages or (is_timing and (flags.checks_only or failed)):
            continue
        print(f"\nStage {name}", flush=True)
        started, record = time.perf_counter(), Record(Path(flags.out), name)
        if is_timing:
            time_steps(stage, record, flags.rounds, Path(flags.out, f"{name}.json"))
        else:
            failed += [f"{check_name} ({name})" for check_name in check(stage(), record)]
        print(f"Stage {name} took {time.perf_counter() - started:.0f} s.", flush=True)
    require(
        not failed, f"These checks failed, and nothing was timed after them: {', '.join(failed)}."
    )


def main(arguments: Sequence[str]) -> None:
    """Parses the flags, makes sure that JAX has an accelerator, and runs the stages."""
    define = Flags("accelerator")
    define.path("out", "The folder for the results. A run resumes from it.", "runs/accelerator")
    define.words("stages", "A comma list of the stages to run.", ",".join(STAGES))
    define.switch("checks_only", "Time nothing.")
    define.switch("on_cpu", "Run even if JAX finds no accelerator.")
    define.count("rounds", "Turns that each contender takes.", 5)
    with short_errors():
        flags = define.parse(arguments, __doc__)
        for name in flags.stages:
            require_choice("stage", name, STAGES)
        share_gpus()
        require(
            flags.on_cpu or jax.default_backend() != "cpu",
            'JAX finds no accelerator; install its build for one, as in pip install "jax[cuda12]".',
        )
        with disk_errors(Path(flags.out)):
            climb(flags)
