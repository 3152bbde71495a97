"""Compiles the library's own programs with less effort than XLA's default, which is slow.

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

# On a GPU, XLA would compile and time dozens of kernels for each product. That takes several times
# as long as the rest of compiling, and saves up to a millisecond in a step.
_NO_KERNEL_SEARCH = (
    ("xla_gpu_enable_triton_gemm", False),
    ("xla_gpu_experimental_enable_fusion_autotuner", False),
)
# With WHILE among the operations that a CUDA graph may hold, the GPU tests a loop's condition by
# itself. Otherwise the host fetches it after each turn.
_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"


class CompileEffort(enum.Enum):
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

    def __init__(self, function: Callable[..., Any], effort: CompileEffort, **options: Any) -> None:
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


def program(effort: CompileEffort, **options: Any) -> Callable[[Callable[..., Any]], Program]:
    """Returns a decorator that makes a function a `Program`."""
    return lambda function: Program(function, effort, **options)


def is_eager() -> bool:
    """Tells whether the caller is outside all of JAX's transforms, and `jit` is on."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        is_outermost = current == jax.extend.core.get_opaque_trace_state()
    return is_outermost and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def compiler_options(effort: CompileEffort) -> dict[str, Any]:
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
