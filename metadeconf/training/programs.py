"""Compiles programs once for all threads, quickly, and keeps only the latest ones.

`fit` runs many short programs from several threads. With `jax.jit` alone, threads would compile the
same one side by side, and a process that fits again and again would run out of memory maps.
"""

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from metadeconf._engine.speed.compiling import CompileEffort, Program
from metadeconf.base.errors import require

# The size of the cache, a rule of thumb. Each program that is kept holds memory maps.
_MOST_PROGRAMS = 64
_LOOKUP = threading.Lock()
# Holds the id of the process that first ran a program, by which a fork is detected.
_FIRST_USE: dict[str, int] = {}


def run_compiled(
    function: Callable[..., Any],
    settings: tuple[Hashable, ...],
    *arguments: Any,
    brief: bool = False,
) -> Any:
    """Compiles and calls `function(*settings, *arguments)`, with the `settings` static.

    Calls with equal settings and argument types share one program, in whichever thread they run.
    A `brief` program does so little work that it is better compiled quickly than optimised.
    """
    require(
        _FIRST_USE.setdefault("process", os.getpid()) == os.getpid(),
        "This process was forked after JAX had run, so JAX would hang. Fork before the first fit "
        'or prediction, or start workers with multiprocessing\'s "spawn".',
    )
    leaves, structure = jax.tree.flatten(arguments)
    types = (structure, *map(jax.typeof, leaves), jax.default_device.value)
    effort = CompileEffort.ONCE if brief else CompileEffort.SIDE_BY_SIDE
    with _LOOKUP:
        program = _program(function, settings, effort, types)
    return program(*arguments)


class _SharedProgram:
    """A jitted function whose first call holds a lock, so that only one thread compiles it."""

    def __init__(self, function: Callable[..., Any], effort: CompileEffort) -> None:
        self._jitted = Program(function, effort)
        self._compiling, self._compiled = threading.Lock(), False

    def __call__(self, *arguments: Any) -> Any:
        with self._compiling:
            if not self._compiled:
                result = self._jitted(*arguments)
                self._compiled = True
                return result
        return self._jitted(*arguments)


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _program(
    function: Callable[..., Any], settings: tuple[Hashable, ...], effort: CompileEffort, _: Hashable
) -> _SharedProgram:
    """Returns the cached program. The last argument, the input types, is only part of the key."""
    return _SharedProgram(functools.partial(function, *settings), effort)
