"""Predicts the angle of rendered Pascal 3D objects, on the data of Yin et al.

python -m experiments.pose --flagfile=experiments/flagfiles/pose.cfg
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
    define_data_flags(define)
    define_angle_flags(define)


def build(flags: FlagValues) -> Benchmark:
    """Builds the angle benchmark on the pose data."""
    folder = data_folder(flags.data_dir, "pose")
    return angle_benchmark(flags, "Pose", poses.POSE_SHAPE, lambda: poses.load_pose(folder))


def main(arguments: Sequence[str]) -> None:
    """Trains, tests and audits one learner on the pose data."""
    launch("pose", __doc__, define_flags, build, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
