"""Few-shot image classification, with fixed or shuffled labels (Appendix D.4 of the paper)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from absl.flags import FlagValues

import metadeconf as md
from experiments.datasets.images import Shape
from experiments.datasets.splits import Splits
from experiments.harness.flags import Flags
from experiments.harness.learners import build_learner
from experiments.harness.methods import DataFacts
from experiments.harness.run import Benchmark
from metadeconf.tools import digest


def define_classification_flags(define: Flags) -> None:
    """Defines the flags that the image classification experiments share."""
    define.choice("labels", "Whether a training class keeps its label.", ["fixed", "shuffled"])
    define.count("ways", "Classes per task.", least=2)
    define.count("classifier_steps", "Training steps of the classifier behind bins and ifsl.")


def classification_benchmark(
    flags: FlagValues,
    title: str,
    network: Any,
    shape: Shape,
    load: Callable[[], tuple[np.ndarray, np.ndarray, Splits]],
    *,
    bin_network: Any,
    label_sets: Sequence[Sequence[str]] = (),
) -> Benchmark:
    """Builds the learner and the N-way task samplers for the images that `load` returns.

    `bin_network` is the classifier whose features are clustered into bins. `label_sets` are the
    paper's sets of classes that share a label. They are used only if they match `--ways` and the
    training classes.
    """

    @functools.cache
    def read() -> tuple[jax.Array, np.ndarray, Splits, list[np.ndarray]]:
        images, classes, splits = load()
        # The samplers share this one copy.
        return jax.device_put(images), classes, splits, splits.examples(classes, "class")

    def pretrained() -> md.Model:
        images, classes, _, (known, *_) = read()
        print("Pretraining a classifier, unless it is cached.", flush=True)
        return md.pretrain(network, key, images, classes, fit_on=known, steps=steps)

    key, steps = jax.random.key(0), flags.classifier_steps
    facts = DataFacts(md.classification(flags.ways), shape, pretrained=pretrained)
    learner, method = build_learner(flags, network, facts)
    images, classes, splits, in_split = read()
    published = (
        flags.labels == "fixed"
        and len(label_sets) == flags.ways
        and {name for names in label_sets for name in names} == set(splits.train)
    )
    labelling = (label_sets if published else flags.labels, "shuffled", "shuffled")
    sizes = {"ways": flags.ways, "shots": flags.shots, "queries": flags.queries}
    samplers = [
        md.data.class_sampler(images, classes, among=among, labels=labels, key=key, **sizes)
        for among, labels in zip(in_split, labelling, strict=True)
    ]
    if (count := learner.head.groups) > 1:
        print("Clustering the images into bins, unless they are cached.", flush=True)
        bins = md.data.cluster_bins(
            bin_network, key, images, classes, count, fit_on=in_split[0], steps=steps
        )
        samplers = [sampler.replace(bins=jax.device_put(bins)) for sampler in samplers]
    train, validation, test = samplers
    labels = "the paper's label sets" if published else f"{flags.labels} labels"
    return Benchmark(
        description=f"{title}: {flags.ways}-way {flags.shots}-shot, {labels}, {splits} classes."
        f"\n{method}",
        learner=learner,
        train=train,
        validation=validation,
        test=test,
        data_digest=digest(images, classes, *in_split),
        data_cures=("label_shuffle",) * (flags.labels == "shuffled"),
    )
