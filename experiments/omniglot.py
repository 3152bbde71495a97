"""Few-shot classification of Omniglot characters, with fixed or shuffled labels.

python -m experiments.omniglot --flagfile=experiments/flagfiles/omniglot.cfg
"""

import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np
from absl.flags import FlagValues
from flax import linen as nn

import metadeconf as md
from experiments.benchmarks.classification import (
    classification_benchmark,
    define_classification_flags,
)
from experiments.datasets import omniglot
from experiments.datasets.downloads import data_folder
from experiments.datasets.splits import Splits
from experiments.harness.flags import Flags, define_data_flags
from experiments.harness.launch import launch
from experiments.harness.run import Benchmark

NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    "strided": functools.partial(md.models.convnet, downsample="stride"),
    "pooled": functools.partial(md.models.convnet, downsample="pool"),
    "unpooled": functools.partial(md.models.convnet, downsample="none"),
    "deep": md.models.encoder_decoder,
    "deep_strided": functools.partial(md.models.encoder_decoder, downsample="stride"),
    "deep_28": functools.partial(md.models.encoder_decoder, pool=False, downsample="stride"),
}
# This is the usual width on Omniglot, as in Finn et al. The classifier behind the bins always has
# it.
_FILTERS = 64


def define_flags(define: Flags) -> None:
    """Adds the flags for the data, the network and the pool of training characters."""
    define_data_flags(define, tfds=True)
    define_classification_flags(define)
    define.text("download_url", "Where missing archives are downloaded from.", omniglot.URL)
    define.choice("network", "The network.", list(NETWORKS))
    define.count("filters", "The filters in each of its four blocks.", _FILTERS)
    define.count("train_classes", "Train on only this many of the 1,020 training characters.")
    define.count("orientations", "Turn and mirror each of them into this many classes.", most=8)


def build(flags: FlagValues) -> Benchmark:
    """Builds the Omniglot benchmark, with the network and characters that the flags name."""

    def load() -> tuple[np.ndarray, np.ndarray, Splits]:
        if flags.tfds:
            images, characters = omniglot.load_tfds(flags.data_dir)
        else:
            folder = data_folder(flags.data_dir, "omniglot")
            images, characters = omniglot.load(folder, flags.download_url)
        splits = omniglot.split(characters, flags.train_classes)
        if not flags.orientations:
            return images, characters, splits
        return omniglot.reoriented(images, characters, splits, flags.orientations)

    title, network = f"Omniglot, {flags.network} network", NETWORKS[flags.network](flags.filters)
    return classification_benchmark(
        flags, title, network, omniglot.SHAPE, load, bin_network=NETWORKS["strided"](_FILTERS)
    )


def main(arguments: Sequence[str]) -> None:
    """Trains, tests and audits one learner on Omniglot."""
    launch("omniglot", __doc__, define_flags, build, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
