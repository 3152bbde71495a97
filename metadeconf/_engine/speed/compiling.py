"""Compiles the library's own programs with less effort on a CPU, where XLA's default is slow.

The options belong to single programs, so nothing changes for the caller's. JAX takes them only on
the outermost `jit`, so inside the caller's transforms a program is an ordinary jitted function.
"""

import enum
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core

from metadeconf.base.errors import InputError
from metadeconf.base.files import cache_folder

_CACHE_BYTES = 2**30


class Effort(enum.Enum):
    """How hard XLA works on a program. The value is the options that say so."""

    # It compiles a fifth sooner than by default, and runs as quickly.
    STEPS = (("xla_backend_optimization_level", 1),)
    # It compiles in half the time, and runs up to a third more slowly.
    BRIEF = (*STEPS, ("xla_cpu_use_fusion_emitters", False))
    # Where other programs keep the cores busy, sharing a small operation among them only costs.
    SIDE_BY_SIDE = (*BRIEF, ("xla_cpu_multi_thread_eigen", False))


class Program:
    """A jitted function. The `options` are those of `jax.jit`."""

    def __init__(self, function: Callable[..., Any], effort: Effort, **options: Any) -> None:
        self._jit = functools.partial(jax.jit, function, **options)
        self._effort, self._nested = effort, self._jit()

    @functools.cached_property
    def outermost(self) -> Any:
        """The form for calls outside all transforms. Making it starts JAX's backend."""
        return self._jit(compiler_options=compiler_options(self._effort))

    def __call__(self, *arguments: Any) -> Any:
        return (self.outermost if is_eager() else self._nested)(*arguments)


def program(effort: Effort, **options: Any) -> Callable[[Callable[..., Any]], Program]:
    return lambda function: Program(function, effort, **options)


def keep_programs() -> None:
    """Turns on JAX's cache on disk. It serves the whole process, so only commands call this."""
    try:
        (folder := cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError, InputError):  # The programs are then compiled each time.
        return
    if jax.config.values["jax_compilation_cache_dir"] is None and os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def is_eager() -> bool:
    """Tells whether the caller is outside all of JAX's transforms, and `jit` is on."""
    here = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        is_outermost = here == jax.extend.core.get_opaque_trace_state()
    return is_outermost and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def compiler_options(effort: Effort) -> dict[str, Any]:
    # Whoever has turned optimisation off wants programs to compile more quickly still.
    if jax.default_backend() != "cpu" or jax.config.read("jax_disable_most_optimizations"):
        return {}
    return {name: value for name, value in effort.value if _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """XLA's options come and go with its releases, and it refuses those that it does not know."""
    try:
        jax.jit(lambda same: same).lower(0).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
