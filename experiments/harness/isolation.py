"""Keeps a measurement apart from the threads, caches and memory of all others."""

import concurrent.futures
import multiprocessing
import resource
import sys
from collections.abc import Callable
from typing import Any


def own_process() -> concurrent.futures.ProcessPoolExecutor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with own_process() as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
