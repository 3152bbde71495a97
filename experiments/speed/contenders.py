"""The implementations that the speed benchmark compares, and how one of them is timed.

A contender is one implementation of the outer step. A turn is one timed spell of its steps.
"""

import functools
import importlib
import importlib.util
import math
import resource
import time
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax

import metadeconf as md
from experiments.harness.isolation import peak_bytes
from experiments.speed.workloads import Workload
from metadeconf._engine.speed.unrolling import SECONDS_PER_DISPATCH
from metadeconf.tools import require

# How far two contenders' losses may differ, relative to the first loss. It is a rule of thumb that
# leaves room for rounding in float32.
_LOSS_TOLERANCE = 1e-3
# The length of the trial run that estimates the time per step, also a rule of thumb.
_PACING_SECONDS = 0.1


class Contender(NamedTuple):
    """An implementation of the outer step that can be timed.

    Attributes:
        module: Names the module `experiments.speed.with_<module>`, which defines `prepare` and
            `accelerator_bytes`.
        options: Keyword arguments for `prepare`.
        needs: The optional packages that it imports.
        same_step: Whether it computes exactly the workload's step, in float32, so that its losses
            must match those of the other contenders.
    """

    module: str = "metadeconf"
    options: Mapping[str, Any] = {}
    needs: tuple[str, ...] = ()
    same_step: bool = True

    @property
    def installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.needs))

    def imported(self) -> ModuleType:
        """Imports and returns the contender's module."""
        return importlib.import_module(f"experiments.speed.with_{self.module}")


def _variant(**options: Any) -> Contender:
    """Returns a metadeconf contender whose options change the step, and with it the losses."""
    return Contender(options=options, same_step=False)


PYTORCH_PEERS = {
    "higher": Contender("higher", needs=("torch", "higher")),
    "torchopt": Contender("torchopt", needs=("torch", "torchopt")),
    "torch.func": Contender("torch_func", needs=("torch",)),
}
COMPILED_PEER = "torch.compile"
# The contenders that are timed by default.
COMPARED = {
    "metadeconf": Contender(),
    "default_settings": Contender(options={"as_in_experiments": False}),
    **PYTORCH_PEERS,
    COMPILED_PEER: Contender("torch_func", {"compiled": True}, ("torch",)),
    "stock_jax": Contender("stock_jax"),
}
# All contenders. The additional ones are metadeconf with other settings or methods.
CONTENDERS = COMPARED | {
    "one_task_at_a_time": Contender(options={"tasks_at_once": 1}),
    "own_convolution": Contender(
        options={"convolution": functools.partial(md.models.fast_conv, on_accelerators=True)}
    ),
    "lax_convolution": Contender(options={"convolution": jax.lax.conv_general_dilated}),
    "bfloat16": _variant(compute_dtype="bfloat16"),
    "multi_step": _variant(multi_step=True),
    "dropout_and_bins": _variant(
        multi_step=True, regularizers=(md.query_dropout(0.1), md.bins(5, weight=0.2))
    ),
    # These take one pass of the body for each set of rows, where MAML takes one for each step.
    "anil": _variant(backbone=md.anil()),
    "protonet": _variant(backbone=md.protonet()),
    "ridge": _variant(backbone=md.ridge()),
}


def installed(names: Sequence[str]) -> list[str]:
    """Returns the named contenders whose packages are installed, and prints a note for the rest."""
    present = [name for name in dict.fromkeys(names) if CONTENDERS[name].installed]
    for name in sorted(set(names) - set(present)):
        print(f'Skipping {name}, which is not installed; add it with pip install ".[peers]".')
    return present


def drop_out(name: str, error: RuntimeError) -> None:
    """Reports a peer's failure, such as running out of memory, but re-raises metadeconf's."""
    if CONTENDERS[name].module == "metadeconf":
        raise error
    print(f"{name} failed: {error}", flush=True)


class Turn(NamedTuple):
    """The measurements from one turn of one contender.

    Attributes:
        losses: The losses of the first two steps. The second follows an update, so it shows gross
            faults in the meta-gradient. The tests compare the meta-gradients themselves.
        first_seconds: The first step's time, which includes tracing and compiling.
        seconds: The mean seconds per step in each burst of steps.
        peak_bytes: On a CPU, how far the process's peak memory rose after its imports, compiler
            included. On an accelerator, the peak device memory.
    """

    losses: list[float]
    first_seconds: float
    seconds: list[float]
    peak_bytes: int


class Stopwatch:
    """Compiles one contender's step for one workload, and then times it in turns.

    Create it in a separate process, since it measures the peak memory of the whole process.
    """

    def __init__(self, contender: Contender, workload: Workload, weights: Any) -> None:
        self._contender = contender
        self._module = contender.imported()
        self._peak_before = _resident_peak()
        self._take_steps = self._module.prepare(
            workload, weights if contender.same_step else None, **contender.options
        )
        (first, self._first_seconds), (second, self._seconds_per_step) = (
            self._timed(1),
            self._timed(1),
        )
        self.losses = [first, second]

    def turn(self, expected: list[float] | None, duration: float) -> Turn:
        """Times bursts of steps for `duration` seconds, and at least one step.

        It first raises if the contender's losses should match `expected` and do not.
        """
        if expected and self._contender.same_step:
            require(
                math.dist(expected, self.losses) <= _LOSS_TOLERANCE * expected[0],
                f"{self._contender.module} has losses {self.losses} and metadeconf {expected}. "
                "They do not compute the same step, so their times cannot be compared.",
            )
        # A single step of a small network is mostly overhead, so a short run estimates its time.
        if trial_steps := int(_PACING_SECONDS / self._seconds_per_step):
            self._seconds_per_step = self._timed(trial_steps)[1]
        burst = math.ceil(min(SECONDS_PER_DISPATCH, duration) / self._seconds_per_step) or 1
        end, seconds = time.perf_counter() + duration, [self._timed(burst)[1]]
        while time.perf_counter() < end:
            seconds.append(self._timed(burst)[1])
        self._seconds_per_step = min(self._seconds_per_step, *seconds)
        peak = self._module.accelerator_bytes() or _resident_peak() - self._peak_before
        return Turn(self.losses, self._first_seconds, seconds, peak)

    def _timed(self, count: int) -> tuple[float, float]:
        """Takes `count` steps, and returns the loss and the mean seconds per step."""
        started = time.perf_counter()
        return self._take_steps(count), (time.perf_counter() - started) / count


def take_turn(
    contender: Contender,
    workload: Workload,
    weights: Any,
    expected: list[float] | None,
    duration: float,
) -> Turn:
    """Compiles a contender's step and times a single turn. Call it in a separate process."""
    return Stopwatch(contender, workload, weights).turn(expected, duration)


def _resident_peak() -> int:
    """Returns this process's peak resident memory so far, in bytes."""
    return peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
