"""Compiles the library's own programs with less effort than XLA's default, which is slow.

The options belong to single programs, so nothing changes for the caller's. JAX takes them only on
the outermost `jit`, so inside the caller's transforms a program is an ordinary jitted function.
"""

import enum
import functools
import glob
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.extend.core

from metadeconf.base.errors import InputError
from metadeconf.base.files import cache_folder

# The most disk space for compiled programs: 1 GiB, a round limit.
_CACHE_BYTES = 2**30
# On a GPU, XLA would compile and time dozens of kernels for each product. That takes several times
# as long as the rest of compiling, and saves up to a millisecond in a step.
_NO_KERNEL_SEARCH = (
    ("xla_gpu_enable_triton_gemm", False),
    ("xla_gpu_experimental_enable_fusion_autotuner", False),
)
# With WHILE among the operations that a CUDA graph may hold, the GPU tests a loop's condition by
# itself. Otherwise the host fetches it after each turn.
_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"


class Effort(enum.Enum):
    """How hard XLA optimises a program. Each value is a tuple of (option, setting) pairs."""

    # For training steps. On a CPU it compiles a fifth sooner than by default, and runs as quickly.
    STEPS = (("xla_backend_optimization_level", 1), *_NO_KERNEL_SEARCH)
    # For one thread's share of a batch. The other cores are busy with other shares, so operations
    # are ordered to spare the caches.
    SHARE = (*STEPS, ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"))
    # For a loop of training steps. It is STEPS on a CPU, and on a GPU it runs without the host.
    LOOP = (*STEPS, ("xla_gpu_enable_command_buffer", _IN_GRAPHS))
    # For short work. On a CPU it compiles in half the time, and runs up to a third more slowly.
    BRIEF = (*STEPS, ("xla_cpu_use_fusion_emitters", False))
    # For small programs that run beside others. Those keep the cores busy, so this one compiles
    # and runs on one thread.
    SIDE_BY_SIDE = (
        *BRIEF,
        ("xla_cpu_multi_thread_eigen", False),
        ("xla_cpu_parallel_codegen_split_count", 1),
    )
    # For work that runs once. On a CPU it compiles in a third of the time of the two above, and
    # runs three times as slowly.
    ONCE = (*SIDE_BY_SIDE, ("xla_backend_optimization_level", 0))


class Program:
    """A jitted function that uses the compiler options of its `effort` where JAX allows them.

    The other `options` are those of `jax.jit`.
    """

    def __init__(self, function: Callable[..., Any], effort: Effort, **options: Any) -> None:
        self._jit = functools.partial(jax.jit, function, **options)
        self._effort, self._nested = effort, self._jit()

    @functools.cached_property
    def outermost(self) -> Any:
        """The jitted function with compiler options, for calls outside all transforms.

        It is made on first use, since choosing the options starts JAX's backend.
        """
        return self._jit(compiler_options=compiler_options(self._effort))

    def __call__(self, *arguments: Any) -> Any:
        return (self.outermost if is_eager() else self._nested)(*arguments)


def program(effort: Effort, **options: Any) -> Callable[[Callable[..., Any]], Program]:
    """Returns a decorator that makes a function a `Program`."""
    return lambda function: Program(function, effort, **options)


def keep_programs() -> None:
    """Turns on JAX's on-disk cache of compiled programs.

    The setting holds for the whole process, so only commands call this.
    """
    try:
        (folder := cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError, InputError):  # The programs are then compiled each time.
        return
    if jax.config.values["jax_compilation_cache_dir"] is None and os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        _replace_damaged_programs(folder)


def _replace_damaged_programs(folder: Path) -> None:
    """Patches JAX to delete a cache entry that it cannot read, so that the entry is written anew.

    JAX never overwrites an entry, so one that a killed process cut short would warn for ever. There
    is no public hook for this. If the private one is missing, the warning merely stays.
    """
    cache = sys.modules.get("jax._src.compilation_cache")
    if (read := getattr(cache, "get_executable_and_time", None)) is None:
        return

    def read_or_forget(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(key, *arguments, **options)
        except Exception:  # Each step of unpacking an entry has its own kind of error.
            for path in folder.glob(f"{glob.escape(key)}-*"):
                path.unlink(missing_ok=True)
            return None, None

    vars(cache)["get_executable_and_time"] = read_or_forget


def is_eager() -> bool:
    """Tells whether the caller is outside all of JAX's transforms, and `jit` is on."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        is_outermost = current == jax.extend.core.get_opaque_trace_state()
    return is_outermost and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def compiler_options(effort: Effort) -> dict[str, Any]:
    """Returns those XLA options of an effort that suit the backend and that this XLA knows."""
    # A user who has turned optimisation off gets quicker compilation than any option here gives.
    if jax.config.read("jax_disable_most_optimizations"):
        return {}
    return {
        name: value for name, value in effort.value if _applies(name) and _is_known(name, value)
    }


def _applies(name: str) -> bool:
    """Tells whether an XLA option is for the default backend, and not a GPU option in XLA_FLAGS."""
    if name.startswith("xla_gpu"):  # The user's own setting wins.
        return jax.default_backend() == "gpu" and name not in os.environ.get("XLA_FLAGS", "")
    return jax.default_backend() == "cpu"


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """Tells whether XLA accepts an option, by compiling a trivial program with it.

    XLA's options come and go with its releases, and it refuses those that it does not know.
    """
    try:
        jax.jit(lambda same: same).lower(0).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
