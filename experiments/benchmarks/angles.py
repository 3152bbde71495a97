"""Predicts the angle that an object is seen from (Appendix D.2 of the paper)."""

from collections.abc import Callable

import jax
from absl.flags import FlagValues
from flax import linen as nn

import metadeconf as md
from experiments.datasets.images import Shape
from experiments.datasets.poses import TURN, Poses
from experiments.harness.flags import Flags
from experiments.harness.learners import build_learner
from experiments.harness.methods import DataFacts
from experiments.harness.run import Benchmark
from metadeconf.tools import digest, require

# Views of one object differ by about this much in brightness. Dividing by it suits the kernels,
# whose length scales start at 1.
_CONTRAST = 0.1


class Thumbnail(nn.Module):
    """A network without weights, whose features are an image's means over a square grid."""

    side: int

    def __call__(self, x: jax.Array) -> jax.Array:
        window = (x.shape[1] // self.side, x.shape[2] // self.side)
        return jax.lax.collapse(nn.avg_pool(x, window, window), 1) / _CONTRAST


def define_angle_flags(define: Flags) -> None:
    """Defines the flags that the pose and COIL-100 experiments share."""
    define.count("thumbnail", "Use no network, but each image shrunk to this many pixels a side.")
    define.count("filters", "The decoder's filters in each block.")


def angle_benchmark(
    flags: FlagValues, title: str, shape: Shape, load: Callable[[], Poses]
) -> Benchmark:
    """Builds the learner and the samplers for angle regression, with one object in each task."""
    facts = DataFacts(md.regression(), shape, label_range=(0, TURN), label_period=TURN)
    require(
        not flags.thumbnail or shape[0] % flags.thumbnail == 0,
        f"--thumbnail is {flags.thumbnail}; give a divisor of the images' side, {shape[0]}.",
    )
    require(
        not (flags.thumbnail and flags.not_adapted),
        "--thumbnail has no layers; add --not_adapted= with no value.",
    )
    deep = md.models.encoder_decoder(flags.filters)
    network = Thumbnail(flags.thumbnail) if flags.thumbnail else deep
    learner, method = build_learner(flags, network, facts)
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
