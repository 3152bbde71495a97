"""The timed workloads: one second-order MAML step with Adam, scored after the last inner step."""

from typing import NamedTuple

import numpy as np

import metadeconf as md

INNER_STEPS = 5
INNER_RATE = 0.01
OUTER_RATE = 1e-3


class Dense(NamedTuple):
    widths: tuple[int, ...]
    batch_norm: bool


class Convolutional(NamedTuple):
    filters: int
    downsample: str


class Workload(NamedTuple):
    network: Dense | Convolutional
    row_shape: tuple[int, ...]
    ways: int | None
    tasks: int
    support: int
    query: int

    def episodes(self) -> md.Episodes:
        """Synthetic inputs, the same in every process."""
        generator = np.random.default_rng(0)

        def rows(count: int) -> md.Rows:
            x = generator.standard_normal((self.tasks, count, *self.row_shape), np.float32)
            if self.ways is None:
                return md.Rows(x, generator.standard_normal((self.tasks, count, 1), np.float32))
            return md.Rows(x, np.tile(np.arange(count) % self.ways, (self.tasks, 1)))

        return md.Episodes(rows(self.support), rows(self.query))


WORKLOADS = {
    "sinusoid": Workload(Dense((40, 40), False), (21,), None, 8, 10, 10),
    "drug": Workload(Dense((500, 500), True), (1024,), None, 8, 16, 16),
    "omniglot": Workload(Convolutional(64, "stride"), (28, 28, 1), 20, 4, 20, 20),
    "miniimagenet": Workload(Convolutional(32, "pool"), (84, 84, 3), 5, 2, 5, 25),
    "omniglot_unpooled": Workload(Convolutional(64, "none"), (28, 28, 1), 20, 2, 20, 20),
}
