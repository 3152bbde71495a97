"""Predicts the angle that an object is seen from (Appendix D.2 of the paper)."""

from collections.abc import Callable

import jax
from absl.flags import FlagValues

import metadeconf as md
from experiments.datasets.poses import TURN, Poses
from experiments.harness.flags import Flags
from experiments.harness.learners import build_learner
from experiments.harness.methods import DataFacts
from experiments.harness.run import Benchmark
from metadeconf.data.cache import digest
from metadeconf.data.images import Shape


def define_angle_flags(define: Flags) -> None:
    define.count("filters", "The decoder's filters in each block.")


def angle_benchmark(
    flags: FlagValues, title: str, shape: Shape, load: Callable[[], Poses]
) -> Benchmark:
    facts = DataFacts(md.regression(), shape, label_range=(0, TURN), label_period=TURN)
    learner, method = build_learner(flags, md.models.encoder_decoder(flags.filters), facts)
    pixels, angles, objects, splits = load()
    images, in_split = jax.device_put(pixels), splits.examples(objects, "object")
    train, validation, test = (
        md.data.task_sampler(
            images, angles, objects, among=among, shots=flags.shots, queries=flags.queries
        )
        for among in in_split
    )
    return Benchmark(
        description=f"{title}: {flags.shots}-shot, {splits} objects.\n{method}",
        learner=learner,
        train=train,
        validation=validation,
        test=test,
        data_digest=digest(pixels, angles, objects, *in_split),
    )
