"""Training batches that come from Python: an iterable of episodes, or a sampler that NumPy runs."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from metadeconf._engine.speed.threads import is_on_one_cpu
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import require
from metadeconf.data.loaders import as_episodes, let_pytorch_collate_rows
from metadeconf.data.samplers import Sampler

# Small batches are stacked, to spread the overhead of a call. Both limits are rules of thumb.
_STACK = 32  # The batches in a stack.
_MOST_STACKED_BYTES = 2**16  # A larger batch gets a separate call.


def step_keys(key: jax.Array, step: Any) -> jax.Array:
    """Returns an outer step's two PRNG keys: one to sample its tasks, and one for `meta_step`."""
    return jax.random.split(jax.random.fold_in(key, step))


def is_traceable(source: Any) -> bool:
    """Tells whether a source of batches is a sampler that can run inside a compiled loop."""
    return getattr(source, "traceable", False) is True


class HostBatches(Iterator[Episodes]):
    """Yields the batch of each outer step from `first_step`, and can go on where a run stopped.

    A list or a data set starts again at its end. A generator then yields nothing more.

    Attributes:
        example: The first batch, which is also the first to be yielded.
    """

    def __init__(self, source: Any, key: jax.Array, tasks: int, first_step: int) -> None:
        if hasattr(source, "sample") and not isinstance(source, Iterable):
            sample, steps = source.sample, itertools.count(first_step)
            source = (sample(step_keys(key, step)[0], tasks) for step in steps)
        require(
            isinstance(source, Iterable) and not isinstance(source, Episodes),
            f"batches is a {type(source).__name__}; give a sampler, or an iterable of md.Episodes, "
            "such as [episodes] for a single batch.",
        )
        let_pytorch_collate_rows()
        self._source, self._iterator = source, iter(source)
        self._waiting: list[Episodes] = []
        self._waiting = list(itertools.islice(self, 1))
        require(self._waiting, "batches holds no episodes; a generator may be used up.")
        self.example = self._waiting[0]

    def __next__(self) -> Episodes:
        if self._waiting:
            return self._waiting.pop()
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._iterator = iter(self._source)
            batch = next(self._iterator)
        return as_episodes(batch)

    def position(self) -> dict[str, Any] | None:
        """Returns the state of a Grain iterator as JSON, or None for any other iterator.

        It is also None with several hosts, since a checkpoint holds the record of only one.
        """
        if not hasattr(self._iterator, "get_state") or jax.process_count() > 1:
            return None
        state = self._iterator.get_state()
        return {"bytes": state.hex()} if isinstance(state, bytes) else {"state": state}

    def resume(self, position: dict[str, Any] | None, taken: int) -> None:
        """Restores the iterator's `position`, or else skips the batches already `taken`."""
        if position is None or not hasattr(self._iterator, "set_state"):
            collections.deque(itertools.islice(self, taken), maxlen=0)
            return
        self._waiting.clear()
        is_bytes = "bytes" in position
        self._iterator.set_state(
            bytes.fromhex(position["bytes"]) if is_bytes else position["state"]
        )


def traced_batches(
    sampler: Sampler, key: jax.Array, tasks: int, first_step: int
) -> Iterator[Episodes]:
    """Yields in Python the same batches that the compiled loop would draw, from `first_step`."""
    return (_traced_batch(sampler, key, tasks, step) for step in itertools.count(first_step))


def is_stackable(batch: Episodes) -> bool:
    """Tells whether a batch is small, and lies where NumPy can read it without a transfer."""
    leaves = jax.tree.leaves(batch)
    return sum(leaf.nbytes for leaf in leaves) <= _MOST_STACKED_BYTES and all(
        not isinstance(leaf, jax.Array) or is_on_one_cpu(leaf) for leaf in leaves
    )


def stacked(batches: Iterable[Episodes]) -> Iterator[tuple[Episodes, int]]:
    """Yields stacks of successive batches of one shape, each with its number of real batches.

    A stack is padded with zeros to a fixed length, so that stacks of one shape share a program.
    """
    for (structure, types), alike in itertools.groupby(batches, _batch_layout):
        for first in alike:
            stack, count = [np.zeros((_STACK, *shape), dtype) for shape, dtype in types], 0
            # Each batch is copied at once, since a generator may refill the same arrays.
            for batch in itertools.chain([first], itertools.islice(alike, _STACK - 1)):
                for slots, leaf in zip(stack, jax.tree.leaves(batch), strict=True):
                    slots[count] = leaf
                count += 1
            yield structure.unflatten(stack), count


def _batch_layout(batch: Episodes) -> tuple[Any, Any]:
    """Returns a batch's tree structure, and the shape and dtype of each leaf."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


@functools.partial(jax.jit, static_argnums=2)
def _traced_batch(sampler: Sampler, key: jax.Array, tasks: int, step: int) -> Episodes:
    """Draws the batch of one outer step, as the compiled loop would."""
    return sampler.on_batch(lambda batch: batch, step_keys(key, step)[0], tasks)
