"""Few-shot classification of Omniglot characters, with fixed or shuffled labels.

python -m experiments.omniglot --flagfile=experiments/flagfiles/omniglot.cfg
"""

import functools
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
from experiments.harness.learners import build_learner
from experiments.harness.methods import DataFacts
from metadeconf.data.cache import digest
from metadeconf.model import Model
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
    define.count("classifier_steps", "Training steps of the classifier behind bins and ifsl.")


def build(flags: FlagValues) -> Benchmark:
    @functools.cache
    def read() -> tuple[np.ndarray, np.ndarray, Sequence[np.ndarray]]:
        folder = data_folder(flags.data_dir, "omniglot")
        images, characters = omniglot.load(folder, flags.download_url)
        return images, characters, omniglot.split(characters, flags.train_classes)

    def pretrained() -> Model:
        images, characters, splits = read()
        kept = np.isin(characters, splits[0])
        print("Pretraining a classifier, unless it is cached.", flush=True)
        return md.pretrain(
            network, jax.random.key(0), images[kept], characters[kept], steps=flags.classifier_steps
        )

    network, row_shape = NETWORKS[flags.network], (omniglot.SIDE, omniglot.SIDE, 1)
    facts = DataFacts(md.classification(flags.ways), row_shape, pretrained=pretrained)
    learner, method = build_learner(flags, network, facts)
    images, characters, splits = read()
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
    if learner.head.groups > 1:
        print("Clustering the images into bins, unless they are cached.", flush=True)
        bins = md.data.cluster_bins(
            NETWORKS["strided"],
            jax.random.key(0),
            images,
            characters,
            learner.head.groups,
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
