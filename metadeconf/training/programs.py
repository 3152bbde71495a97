"""Compiles programs once for all threads, quickly, and keeps only the latest ones.

`fit` runs many short programs from several threads. With `jax.jit` alone, threads would compile the
same one side by side, and a process that fits again and again would run out of memory maps.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

_MOST_PROGRAMS = 64
# On a CPU these halve the time to compile small programs, and make them no slower.
_CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
}
_LOOKUP = threading.Lock()


def run_compiled(
    function: Callable[..., Any], settings: tuple[Hashable, ...], *arguments: Any
) -> Any:
    """Returns `function(*settings, *arguments)`. Equal settings share their programs."""
    leaves, structure = jax.tree.flatten(arguments)
    types = (structure, *map(jax.typeof, leaves), jax.default_device.value)
    with _LOOKUP:
        program = _program(function, settings, types)
    return program(*arguments)


class _Program:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._jitted = jax.jit(function, compiler_options=_compiler_options())
        self._compiling, self._compiled = threading.Lock(), False

    def __call__(self, *arguments: Any) -> Any:
        with self._compiling:
            if not self._compiled:
                result = self._jitted(*arguments)
                self._compiled = True
                return result
        return self._jitted(*arguments)


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _program(function: Callable[..., Any], settings: tuple[Hashable, ...], _: Hashable) -> _Program:
    return _Program(functools.partial(function, *settings))


@functools.cache
def _compiler_options() -> dict[str, Any]:
    """XLA's options come and go with its releases, and it refuses those that it does not know."""

    def is_known(name: str) -> bool:
        try:
            jax.jit(lambda: 0).lower().compile({name: _CPU_OPTIONS[name]})
        except jax.errors.JaxRuntimeError:
            return False
        return True

    # Whoever has turned optimisation off wants programs to compile more quickly still.
    applies = jax.default_backend() == "cpu" and not jax.config.read(
        "jax_disable_most_optimizations"
    )
    names = _CPU_OPTIONS if applies else ()
    return {name: _CPU_OPTIONS[name] for name in names if is_known(name)}
