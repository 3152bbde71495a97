"""Who can be timed, and one turn of one contender."""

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

_LOSS_TOLERANCE = 1e-3
_PACING_SECONDS = 0.1


class Contender(NamedTuple):
    """`experiments.speed.with_MODULE.prepare` gets the options.

    Attributes:
        same_step: Whether it computes the workload itself, in float32, and so must match it.
    """

    module: str = "metadeconf"
    options: Mapping[str, Any] = {}
    needs: tuple[str, ...] = ()
    same_step: bool = True

    @property
    def installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.needs))

    def imported(self) -> ModuleType:
        return importlib.import_module(f"experiments.speed.with_{self.module}")


def _variant(**options: Any) -> Contender:
    return Contender(options=options, same_step=False)


PYTORCH_PEERS = {
    "higher": Contender("higher", needs=("torch", "higher")),
    "torchopt": Contender("torchopt", needs=("torch", "torchopt")),
    "torch.func": Contender("torch_func", needs=("torch",)),
}
COMPILED_PEER = "torch.compile"
COMPARED = {
    "metadeconf": Contender(),
    "default_settings": Contender(options={"as_in_experiments": False}),
    **PYTORCH_PEERS,
    COMPILED_PEER: Contender("torch_func", {"compiled": True}, ("torch",)),
    "stock_jax": Contender("stock_jax"),
}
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
    """Leaves out, with a note, the contenders whose packages are missing."""
    present = [name for name in dict.fromkeys(names) if CONTENDERS[name].installed]
    for name in sorted(set(names) - set(present)):
        print(f'Skipping {name}, which is not installed; add it with pip install ".[peers]".')
    return present


def drop_out(name: str, error: RuntimeError) -> None:
    """A peer may fail, as by running out of memory. Our own failure ends the run."""
    if CONTENDERS[name].module == "metadeconf":
        raise error
    print(f"{name} failed: {error}", flush=True)


class Turn(NamedTuple):
    """What one process measured.

    Attributes:
        losses: Of the first two steps. The second follows an update, so it shows gross
            faults in the meta-gradient. The tests compare that exactly.
        first_seconds: The first step's time, which includes tracing and compiling.
        peak_bytes: On a CPU, how far the process's peak rose after its imports, compiler
            included. On an accelerator, the peak there.
    """

    losses: list[float]
    first_seconds: float
    seconds: list[float]
    peak_bytes: int


class Stopwatch:
    """One contender on one workload, compiled and paced. Make it in a process of its own."""

    def __init__(self, contender: Contender, workload: Workload, weights: Any) -> None:
        self._contender = contender
        self._module = contender.imported()
        self._before = _resident_peak()
        self._take_steps = self._module.prepare(
            workload, weights if contender.same_step else None, **contender.options
        )
        (first, self._first_seconds), (second, self._pace) = self._timed(1), self._timed(1)
        self.losses = [first, second]

    def turn(self, expected: list[float] | None, duration: float) -> Turn:
        """Times steps for `duration` seconds, and at least one, if the losses are as expected."""
        if expected and self._contender.same_step:
            require(
                math.dist(expected, self.losses) <= _LOSS_TOLERANCE * expected[0],
                f"{self._contender.module} has losses {self.losses} and metadeconf {expected}. "
                "They do not compute the same step, so their times cannot be compared.",
            )
        # One step alone is mostly overhead in a small network, so a short run sets the pace.
        if trial := int(_PACING_SECONDS / self._pace):
            self._pace = self._timed(trial)[1]
        burst = math.ceil(min(SECONDS_PER_DISPATCH, duration) / self._pace) or 1
        end, seconds = time.perf_counter() + duration, [self._timed(burst)[1]]
        while time.perf_counter() < end:
            seconds.append(self._timed(burst)[1])
        self._pace = min(self._pace, *seconds)
        peak = self._module.accelerator_bytes() or _resident_peak() - self._before
        return Turn(self.losses, self._first_seconds, seconds, peak)

    def _timed(self, count: int) -> tuple[float, float]:
        started = time.perf_counter()
        return self._take_steps(count), (time.perf_counter() - started) / count


def take_turn(
    contender: Contender,
    workload: Workload,
    weights: Any,
    expected: list[float] | None,
    duration: float,
) -> Turn:
    """Takes a single turn. Run it in a process of its own."""
    return Stopwatch(contender, workload, weights).turn(expected, duration)


def _resident_peak() -> int:
    return peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
