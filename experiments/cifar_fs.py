"""Few-shot classification of CIFAR-FS, which stands in for miniImageNet.

python -m experiments.cifar_fs --flagfile=experiments/flagfiles/cifar_fs.cfg
"""

import sys
from collections.abc import Sequence

import numpy as np
from absl.flags import FlagValues

import metadeconf as md
from experiments.benchmarks.classification import (
    classification_benchmark,
    define_classification_flags,
)
from experiments.datasets import cifar_fs
from experiments.datasets.downloads import data_folder
from experiments.datasets.splits import Splits
from experiments.harness.flags import Flags, define_data_flags
from experiments.harness.launch import launch
from experiments.harness.run import Benchmark


def define_flags(define: Flags) -> None:
    """Adds the flags for the data's location and for classification."""
    define_data_flags(define, tfds=True)
    define_classification_flags(define)


def build(flags: FlagValues) -> Benchmark:
    """Builds the CIFAR-FS benchmark, with the same networks as for miniImageNet."""

    def load() -> tuple[np.ndarray, np.ndarray, Splits]:
        if flags.tfds:
            return cifar_fs.load_tfds(flags.data_dir)
        return cifar_fs.load(data_folder(flags.data_dir, "cifar_fs"))

    return classification_benchmark(
        flags,
        "CIFAR-FS, a stand-in for miniImageNet",
        md.models.convnet(32, downsample="pool"),
        cifar_fs.SHAPE,
        load,
        bin_network=md.models.convnet(32, downsample="stride"),
    )


def main(arguments: Sequence[str]) -> None:
    """Trains, tests and audits one learner on CIFAR-FS."""
    launch("cifar_fs", __doc__, define_flags, build, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
