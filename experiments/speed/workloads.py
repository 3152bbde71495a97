"""The timed workloads: one second-order MAML step with Adam, scored after the last inner step."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from flax import linen as nn

import metadeconf as md
from experiments.examples.tagger import WORDS, Tagger
from experiments.speed.gpt2_adapters import Gpt2Adapters

# The learning rates do not change a step's cost, so these untuned values serve every workload.
INNER_RATE = 0.01
OUTER_RATE = 1e-3
BLOCKS = 4  # The depth of the standard few-shot network, which `md.models.convnet` builds.


class Dense(NamedTuple):
    """A multilayer perceptron with ReLUs, given by the widths of its hidden layers."""

    widths: tuple[int, ...]
    batch_norm: bool

    def module(self) -> nn.Module:
        return md.models.mlp(self.widths, batch_norm=self.batch_norm)

    def products(self, row_shape: tuple[int, ...], outputs: int) -> list[int]:
        """Returns the multiplications that each layer, the head included, spends on one row."""
        sizes = (*row_shape, *self.widths, outputs)
        return [inputs * width for inputs, width in itertools.pairwise(sizes)]


class Convolutional(NamedTuple):
    """A network of four 3x3 convolutions, each with batch norm and a ReLU.

    Attributes:
        downsample: How each block halves the image: by "stride", by max "pool", or "none". Without
            downsampling, the features are averaged over the image.
    """

    filters: int
    downsample: str

    def module(self) -> nn.Module:
        return md.models.convnet(self.filters, downsample=self.downsample)

    def products(self, row_shape: tuple[int, ...], outputs: int) -> list[int]:
        """Returns the multiplications that each layer, the head included, spends on one image."""
        (side, _, channels), layers = row_shape, []
        for _ in range(BLOCKS):
            side = math.ceil(side / 2) if self.downsample == "stride" else side
            layers.append(side**2 * 9 * channels * self.filters)
            side, channels = side // 2 if self.downsample == "pool" else side, self.filters
        return [*layers, (1 if self.downsample == "none" else side**2) * channels * outputs]


class Transformer(NamedTuple):
    """The tagger of `experiments.examples`, on sentences that are all of one length."""

    width: int

    def module(self) -> nn.Module:
        return nn.Sequential(
            [lambda ids: {"x": {"ids": ids, "real": ids >= 0}}, Tagger(self.width)]
        )

    def products(self, row_shape: tuple[int, ...], outputs: int) -> list[int]:
        """Returns the multiplications for one sentence: none in the embedding, then all others."""
        (tokens,) = row_shape
        return [0, tokens * self.width * (6 * self.width + 2 * tokens + outputs)]


class Workload(NamedTuple):
    """A network and the sizes of a batch of tasks, which together define one outer step.

    Attributes:
        row_shape: The shape of one row's input.
        ways: The number of classes, or None for regression.
        tasks: The number of tasks in a batch.
        support: The number of support rows in each task.
        query: The number of query rows in each task.
        devices: The most devices that the matching experiment uses, if it sets a limit.
    """

    network: Dense | Convolutional | Transformer | Gpt2Adapters
    row_shape: tuple[int, ...]
    ways: int | None
    tasks: int
    support: int
    query: int
    inner_steps: int = 5
    devices: int | None = None

    def episodes(self) -> md.Episodes:
        """Returns a batch of synthetic tasks, the same in every process."""
        generator = np.random.default_rng(0)

        def rows(count: int) -> md.Rows:
            if isinstance(self.network, Transformer):
                ids = generator.integers(WORDS, size=(self.tasks, count, *self.row_shape))
                return md.Rows(ids, ids % (self.ways or 1))
            shape = (self.tasks, count, *self.row_shape)
            if isinstance(self.network, Gpt2Adapters):
                ids = generator.integers(self.network.words, size=shape)
                x: Any = {"ids": ids, "mask": np.ones(shape, bool)}
            else:
                x = generator.standard_normal(shape, np.float32)
            if self.ways is None:
                return md.Rows(x, generator.standard_normal((self.tasks, count, 1), np.float32))
            return md.Rows(x, np.tile(np.arange(count) % self.ways, (self.tasks, 1)))

        return md.Episodes(rows(self.support), rows(self.query))

    def operations(self) -> int:
        """Counts the floating-point operations in the matrix products of one textbook MAML step.

        A layer takes 3 products for a gradient, and 9 for a gradient that is differentiated
        again. The first layer needs no gradient at its inputs, so it takes 2 and 4.
        """
        if isinstance(self.network, Gpt2Adapters):
            support, query = self.network.products_per_token(self.inner_steps)
            tokens = self.tasks * math.prod(self.row_shape)
            return 2 * tokens * (self.support * support + self.query * query)
        first, *others = self.network.products(self.row_shape, self.ways or 1)
        inner = self.inner_steps * self.support * (4 * first + 9 * sum(others))
        return 2 * self.tasks * (inner + self.query * (2 * first + 3 * sum(others)))


# The networks are those of the experiments and examples. After each come the shape of a row and the
# numbers of classes, tasks, support rows and query rows.
WORKLOADS = {
    "sinusoid": Workload(Dense((40, 40), False), (21,), None, 8, 10, 10, devices=1),
    "drug": Workload(Dense((500, 500), True), (1024,), None, 8, 16, 16),
    "omniglot": Workload(Convolutional(64, "stride"), (28, 28, 1), 20, 4, 20, 20),
    "miniimagenet": Workload(Convolutional(32, "pool"), (84, 84, 3), 5, 2, 5, 25),
    "omniglot_unpooled": Workload(Convolutional(64, "none"), (28, 28, 1), 20, 2, 20, 20),
    "transformer": Workload(Transformer(16), (8,), 3, 8, 4, 4, devices=1),
    "lora": Workload(Gpt2Adapters(), (16,), 5, 2, 10, 10, inner_steps=2, devices=1),
}
# The number of tasks in a batch in the paper, which gives none for sinusoids.
PAPER_TASKS = {"drug": 8, "omniglot": 8, "miniimagenet": 4, "omniglot_unpooled": 8}
AT_PAPER_BATCHES = {
    label: workload._replace(tasks=PAPER_TASKS.get(label, workload.tasks))
    for label, workload in WORKLOADS.items()
}
