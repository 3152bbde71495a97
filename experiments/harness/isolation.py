"""Keeps a measurement apart from the threads, caches and memory of all others."""

import concurrent.futures
import multiprocessing
import resource
import sys
from collections.abc import Callable
from typing import Any


def own_process() -> concurrent.futures.ProcessPoolExecutor:
    """Returns an executor with a single worker, which is spawned and so starts afresh."""
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function(*arguments)` in a new process, and returns its result."""
    with own_process() as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes(usage: resource.struct_rusage) -> int:
    """Returns the peak resident memory in bytes. macOS reports it in bytes, and Linux in KiB."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
