"""Runs folds and methods side by side, on all cores and devices."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import joblib

Item = TypeVar("Item")
Result = TypeVar("Result")
# A rule of thumb. Python's share of the work runs on one core, so more threads would only take
# memory.
_MOST_THREADS = 16


class Workers:
    """Runs jobs on threads, and spreads them over the devices.

    Threads are enough, since XLA, LightGBM and NumPy all release the global interpreter lock.
    """

    def __init__(self) -> None:
        # A CPU's devices share its cores, so more than one would only compile everything again.
        self._devices = jax.local_devices()[: 1 if jax.default_backend() == "cpu" else None]
        self.count = max(min(joblib.cpu_count(), _MOST_THREADS), len(self._devices))
        self._stopped = threading.Event()

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Applies a function to all items in parallel, and returns the results in order.

        After an error or an interrupt, the other items stop at their next `check_in`.
        """

        def run(place: int, item: Item) -> Result:
            if len(self._devices) == 1:
                return function(item)
            with jax.default_device(self._devices[place % len(self._devices)]):
                return function(item)

        # One more than the cores, since a thread may be waiting for another to compile.
        with ThreadPoolExecutor(self.count + 1) as pool:
            futures = [pool.submit(run, *pair) for pair in enumerate(items)]
            try:
                return [future.result() for future in futures]
            except BaseException:
                self._stopped.set()
                pool.shutdown(cancel_futures=True)
                raise

    def side_by_side(self, *jobs: Callable[[], Any]) -> list[Any]:
        """Calls the jobs in parallel, and returns their results in order."""
        return self.map(lambda job: job(), jobs)

    def check_in(self) -> None:
        """Raises `CancelledError` after an error or an interrupt. Long jobs call it regularly."""
        if self._stopped.is_set():
            raise CancelledError
