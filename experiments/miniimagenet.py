"""Few-shot classification of miniImageNet, with the paper's label sets or shuffled labels.

python -m experiments.miniimagenet --flagfile=experiments/flagfiles/miniimagenet.cfg
"""

import sys
from collections.abc import Sequence

from absl.flags import FlagValues

import metadeconf as md
from experiments.benchmarks.classification import (
    classification_benchmark,
    define_classification_flags,
)
from experiments.datasets import miniimagenet
from experiments.datasets.downloads import data_folder
from experiments.harness.flags import Flags, define_data_flags
from experiments.harness.launch import launch
from experiments.harness.run import Benchmark


def define_flags(define: Flags) -> None:
    """Adds the flags for the data's location and for classification."""
    define_data_flags(define)
    define_classification_flags(define)


def build(flags: FlagValues) -> Benchmark:
    """Builds the miniImageNet benchmark, with four convolutional blocks of 32 filters."""
    return classification_benchmark(
        flags,
        "miniImageNet",
        md.models.convnet(32, downsample="pool"),
        miniimagenet.SHAPE,
        lambda: miniimagenet.load(data_folder(flags.data_dir, "miniimagenet")),
        bin_network=md.models.convnet(32, downsample="stride"),
        label_sets=miniimagenet.LABEL_SETS,
    )


def main(arguments: Sequence[str]) -> None:
    """Trains, tests and audits one learner on miniImageNet."""
    launch("miniimagenet", __doc__, define_flags, build, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
