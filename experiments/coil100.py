"""Predicts the turntable angle of COIL-100 objects, which stand in for the pose data.

python -m experiments.coil100 --flagfile=experiments/flagfiles/coil100.cfg
"""

import sys
from collections.abc import Sequence

from absl.flags import FlagValues

from experiments.benchmarks.angles import angle_benchmark, define_angle_flags
from experiments.datasets import poses
from experiments.datasets.downloads import data_folder
from experiments.harness.flags import Flags, define_data_flags
from experiments.harness.launch import launch
from experiments.harness.run import Benchmark


def define_flags(define: Flags) -> None:
    """Adds the flags for the data's location and for angle regression."""
    define_data_flags(define, tfds=True)
    define_angle_flags(define)


def build(flags: FlagValues) -> Benchmark:
    """Builds the angle benchmark on COIL-100, read from files or from TFDS."""

    def load() -> poses.Poses:
        if flags.tfds:
            return poses.load_coil_tfds(flags.data_dir)
        return poses.load_coil(data_folder(flags.data_dir, "coil100"))

    return angle_benchmark(flags, "COIL-100, a stand-in for pose", poses.COIL_SHAPE, load)


def main(arguments: Sequence[str]) -> None:
    """Trains, tests and audits one learner on COIL-100."""
    launch("coil100", __doc__, define_flags, build, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
