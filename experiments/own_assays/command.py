"""Gives FS-Mol's exact nM measurements to `metadeconf fit`, as one CSV file such as a user has.

python -m experiments.own_assays --workdir=runs/own_assays
"""

from collections.abc import Sequence
from pathlib import Path

from experiments.datasets import fsmol
from experiments.datasets.assays import exact
from experiments.datasets.downloads import data_folder
from experiments.harness.flags import Flags
from metadeconf import auto
from metadeconf.auto.io.writing import writer_for
from metadeconf.tools import short_errors


def main(arguments: Sequence[str]) -> None:
    """Writes the measurements as one CSV file, fits it, and prints the fit's summary."""
    define = Flags("own_assays")
    define.path("workdir", "Holds the file, and the fit.", "runs/own_assays")
    define.path("data_dir", "FS-Mol's folder, as in experiments.fsmol.")
    define.text("method", "As in metadeconf fit.", "auto")
    define.count("shots", "Support compounds.", 16)
    define.number("minutes", "As in metadeconf fit.")
    with short_errors():
        flags = define.parse(arguments, __doc__)
        measured = exact(fsmol.measurements(data_folder(flags.data_dir, "fsmol")), {})
        # A repeat would put a query compound's answer into the support set.
        merged = measured.groupby(["assay", "smiles"], as_index=False).activity.mean()
        file = Path(flags.workdir, "assays.csv")
        writer_for(file)(merged)
        results = auto.fit(
            file,
            workdir=file.with_name("fit"),
            task="assay",
            target="activity",
            smiles="smiles",
            shots=flags.shots,
            method=flags.method,
            minutes=flags.minutes,
        )
        print(results)
