"""Predicts drug activity on FS-Mol, which stands in for the pQSAR assays.

python -m experiments.fsmol --flagfile=experiments/flagfiles/fsmol.cfg

With --protocol=published, it scores `metadeconf fit` by FS-Mol's own protocol, and has other flags.
"""

import sys
from collections.abc import Sequence

from absl.flags import FlagValues

from experiments.benchmarks import fsmol_protocol
from experiments.benchmarks.activity import activity_benchmark, define_activity_flags
from experiments.datasets import fsmol
from experiments.datasets.downloads import data_folder
from experiments.harness.flags import Flags, define_data_flags
from experiments.harness.launch import launch
from experiments.harness.run import Benchmark

_PUBLISHED = "--protocol=published"


def define_flags(define: Flags) -> None:
    """Adds the flags for the data's location and for assays."""
    define_data_flags(define)
    define_activity_flags(define)
    define.count("least_queries", "Leave out assays with fewer compounds beyond --shots.", least=2)


def build(flags: FlagValues) -> Benchmark:
    """Builds the activity benchmark on those of FS-Mol's assays that are large enough."""
    folder, least = data_folder(flags.data_dir, "fsmol"), flags.shots + flags.least_queries
    title = "FS-Mol, a stand-in for pQSAR"
    return activity_benchmark(flags, title, lambda: fsmol.load(folder, least))


def main(arguments: Sequence[str]) -> None:
    """Trains, tests and audits one learner on FS-Mol, or else runs the published protocol."""
    if _PUBLISHED in arguments:
        fsmol_protocol.main([argument for argument in arguments if argument != _PUBLISHED])
    else:
        launch("fsmol", __doc__, define_flags, build, arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
