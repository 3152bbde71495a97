"""Few-shot classification of Omniglot characters, with fixed or shuffled labels.

python -m experiments.omniglot --flagfile=experiments/flagfiles/omniglot.cfg
"""

import sys
from collections.abc import Sequence

import jax
import numpy as np
from absl.flags import FlagValues

import metadeconf as md
from experiments.datasets import omniglot
from experiments.datasets.downloads import data_folder
from experiments.harness.flags import Flags
from experiments.harness.launch import launch
from experiments.harness.methods import DataFacts, build_learner
from metadeconf.data.cache import digest
from metadeconf.training.run import Benchmark

NETWORKS = {
    "strided": md.models.convnet(downsample="stride"),
    "pooled": md.models.convnet(downsample="pool"),
    "unpooled": md.models.convnet(downsample="none"),
    "deep": md.models.encoder_decoder(),
}


def define_flags(define: Flags) -> None:
    define.text(
        "data_dir",
        "The folder of the two archives; by default omniglot/ under $METADECONF_DATA, or else "
        "under the user's cache.",
    )
    define.text("download_url", "Where missing archives are downloaded from.", omniglot.URL)
    define.choice("network", "The network.", list(NETWORKS))
    define.choice("labels", "Whether a training class keeps its label.", ["fixed", "shuffled"])
    define.count("ways", "Classes per task.", least=2)
    define.count("train_classes", "Train on only this many of the 1,020 training characters.")
    define.count("classifier_steps", "Training steps of the classifier that the bins come from.")


def build(flags: FlagValues) -> Benchmark:
    learner, method = build_learner(
        flags,
        NETWORKS[flags.network],
        md.classification(flags.ways),
        DataFacts((omniglot.SIDE, omniglot.SIDE, 1)),
    )
    images, characters = omniglot.load(data_folder(flags.data_dir, "omniglot"), flags.download_url)
    splits = omniglot.split(characters, flags.train_classes)
    in_split = [np.isin(characters, names) for names in splits]
    samplers = [
        md.data.class_sampler(
            images[kept],
            characters[kept],
            ways=flags.ways,
            shots=flags.shots,
            queries=flags.queries,
            labels=labels,
            key=jax.random.key(0),
        )
        for kept, labels in zip(in_split, (flags.labels, "shuffled", "shuffled"), strict=True)
    ]
    if learner.head_groups > 1:
        print("Clustering the images into bins, unless they are cached.", flush=True)
        bins = md.data.cluster_bins(
            NETWORKS["strided"],
            jax.random.key(0),
            images,
            characters,
            learner.head_groups,
            fit_on=in_split[0],
            steps=flags.classifier_steps,
        )
        samplers = [
            sampler.replace(bins=jax.device_put(bins[kept]))
            for sampler, kept in zip(samplers, in_split, strict=True)
        ]
    train, validation, test = samplers
    sizes = " / ".join(str(len(names)) for names in splits)
    return Benchmark(
        description=f"Omniglot: {flags.ways}-way {flags.shots}-shot, {flags.labels} labels, "
        f"{flags.network} network, {sizes} training / validation / test characters.\n{method}",
        learner=learner,
        train=train,
        validation=validation,
        test=test,
        data_digest=digest(images, characters),
    )


def main(arguments: Sequence[str]) -> None:
    launch("omniglot", __doc__, define_flags, build, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
