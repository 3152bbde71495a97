"""Sets JAX up for an experiment: its devices, its hosts and its cache of compiled programs."""

import contextlib
import gc
import math
import os
import re
import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import jax
from absl.flags import FlagValues

import metadeconf as md
from experiments.harness.flags import Flags
from metadeconf.tools import cores, require
from metadeconf.training.compilation_cache import enable_compilation_cache
from metadeconf.training.hosts import connect_hosts

# By default XLA ends the process when one CPU device waits 40 s for another, as in a long test.
_PATIENCE = "--xla_cpu_collective_call_terminate_timeout_seconds=86400"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def define_machine_flags(define: Flags) -> None:
    """Defines the flags for devices, memory and several hosts."""
    define.count("devices", "The most devices to use on each host; a CPU has one for each core.")
    define.count("tasks_at_once", "The most tasks that a device runs together; fewer save memory.")
    define.switch("remat", "Recompute inner steps in the backward pass, which saves memory.")
    define.switch("distributed", "Join the other hosts of a Slurm job or a TPU slice.")
    define.text("coordinator", "Elsewhere, join the other hosts at the first one's ADDRESS:PORT.")
    define.count("hosts", "With --coordinator, the number of processes.")
    define.count("host", "With --coordinator, this process's place, from 0.", least=0)


def start_jax(flags: FlagValues) -> None:
    """Sets up JAX's devices, hosts and compilation cache. Call this before any computation."""
    place = (flags.coordinator, flags.hosts, flags.host)
    require(
        place == (None,) * 3 or (None not in place and flags.host < flags.hosts),
        "Give --coordinator, --hosts and --host together, with --host below --hosts.",
    )
    require(
        flags.coordinator is None or re.fullmatch(r".+:\d+", flags.coordinator),
        f"--coordinator is {flags.coordinator!r}; give ADDRESS:PORT, such as 10.0.0.1:8476.",
    )
    gc.set_threshold(50_000)  # Tracing makes many objects, and little garbage.
    split_cpu(flags.task_batch, flags.devices)
    if getattr(flags, "tour", False):  # Its rivals train in other processes meanwhile.
        share_gpus()
    if flags.distributed or flags.coordinator:
        try:
            jax.distributed.initialize(*place)
        except ValueError as error:
            raise md.InputError(
                "No Slurm job or TPU slice was found; give --coordinator, --hosts and --host."
            ) from error
        require(
            len(set(Counter(device.process_index for device in jax.devices()).values())) == 1,
            "The hosts have different numbers of devices; on CPUs, give all the same --devices.",
        )
        connect_hosts(tuple(devices_for(flags.task_batch, flags.devices) or ()))
        # Only the first host writes to the cache. Under jax 0.12, a CPU program that comes from
        # there hangs when it exchanges data with one that another host has just compiled.
        if jax.default_backend() == "cpu":
            return
    enable_compilation_cache()


def split_cpu(tasks: int, most_cores: int | None) -> None:
    """Makes JAX treat each CPU core as a device.

    A core that takes whole tasks is quicker than one that shares in every small operation.
    """
    with contextlib.suppress(RuntimeError):  # JAX is running already, in the caller's program.
        jax.config.update("jax_num_cpu_devices", most_cores or min(cores(), tasks))
        if most_cores:
            os.environ.setdefault("PJRT_NPROC", str(most_cores))  # The size of XLA's thread pool.
        os.environ["XLA_FLAGS"] = f"{_PATIENCE} {os.environ.get('XLA_FLAGS', '')}"


def devices_for(tasks: int, most_on_a_host: int | None) -> list[Any] | None:
    """Returns the fewest devices of each host that finish a batch of tasks as soon as all would.

    The result is for `md.learner`, and is None where one device is enough.
    """
    by_host = defaultdict(list)
    for device in jax.devices():
        by_host[device.process_index].append(device)
    share = math.ceil(tasks / len(by_host))
    turns = math.ceil(share / min(len(on_host[:most_on_a_host]) for on_host in by_host.values()))
    devices = [
        device for on_host in by_host.values() for device in on_host[: math.ceil(share / turns)]
    ]
    return devices if len(devices) > 1 else None


def visible_gpus() -> list[str]:
    """Names the GPUs as CUDA_VISIBLE_DEVICES does. Asking JAX would claim their memory."""
    if (given := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in given.replace(" ", "").split(",") if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    return re.findall(r"GPU-\S+", subprocess.run(command, capture_output=True, text=True).stdout)


def share_gpus() -> None:
    """Makes this process and its children take only the GPU memory that they need.

    Each would otherwise claim three quarters of it. Call this before any computation.
    """
    os.environ.setdefault(_PREALLOCATE, "false")


def job_environments(jobs: int, gpus: Sequence[str]) -> list[dict[str, str]]:
    """Returns environment variables for each job, which deal the GPUs to the jobs in turn.

    Jobs that share a GPU take only the memory that they need.
    """
    sharing = {_PREALLOCATE: "false"} if jobs > len(gpus) else {}
    return [
        {"CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)], **sharing} if gpus else {}
        for job in range(jobs)
    ]
