"""Predicts drug activity on the pQSAR assays, with their given support and query sets.

python -m experiments.drug --flagfile=experiments/flagfiles/drug.cfg
"""

import sys
from collections.abc import Sequence

from absl.flags import FlagValues

from experiments.benchmarks.activity import activity_benchmark, define_activity_flags
from experiments.datasets import pqsar
from experiments.datasets.downloads import data_folder
from experiments.harness.flags import Flags, define_data_flags
from experiments.harness.launch import launch
from experiments.harness.run import Benchmark


def define_flags(define: Flags) -> None:
    """Adds the flags for the data's location, for assays and for the published split."""
    define_data_flags(define)
    define_activity_flags(define)
    define.choice("group", "Which of the four published splits to use.", ["1", "2", "3", "4"])


def build(flags: FlagValues) -> Benchmark:
    """Builds the activity benchmark on the split of pQSAR that `--group` names."""
    folder, group = data_folder(flags.data_dir, "drug"), int(flags.group)
    return activity_benchmark(flags, f"pQSAR, group {group}", lambda: pqsar.load(folder, group))


def main(arguments: Sequence[str]) -> None:
    """Trains, tests and audits one learner on pQSAR."""
    launch("drug", __doc__, define_flags, build, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
