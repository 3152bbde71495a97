"""Measures the time and memory of `metadeconf fit` and `predict`. Keep the machine idle meanwhile.

python -m experiments.cost
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from experiments.datasets.planted import ROWS, planted
from experiments.harness.flags import Flags
from experiments.harness.isolation import in_own_process, peak_bytes
from metadeconf.auto.dataset.settings import Settings
from metadeconf.tools import require, require_choice, short_errors

# The small table has this many tasks, and a new task has this many support rows. Like the sizes
# below, they are round choices.
_TASKS, _SHOTS = 200, 10
# The largest prediction has as many support rows as `predict` uses for one task.
_MOST_SUPPORT, _MANY_QUERIES = 2000, 10_000
# The large table has this shape.
_MOST_ROWS, _COLUMNS = 1_000_000, 50


def measure(label: str, *arguments: object) -> None:
    """Prints the time and peak memory of one `metadeconf` command, with its imports."""
    command = [sys.executable, "-m", "metadeconf", *map(str, arguments)]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    require(status == 0, f"{' '.join(command)} failed.")
    seconds = time.perf_counter() - started
    print(f"{label}: {seconds:.2f} s, {peak_bytes(usage) / 1e9:.2f} GB", flush=True)


def small(folder: Path) -> None:
    """Measures `fit` on a small table, and then `predict` on small and large requests."""
    table = planted("wave", "code", _TASKS + 10, seed=0)
    known, new = table[: _TASKS * ROWS], table[_TASKS * ROWS :]
    early = new.index % ROWS < _SHOTS
    for name, part in (("known", known), ("support", new[early]), ("query", new[~early])):
        part.to_csv(folder / f"{name}.csv", index=False)
    _measure_fit(f"fit, {_TASKS} tasks of {ROWS} rows", folder / "known.csv")
    files = [f"--{name}={folder / name}.csv" for name in ("support", "query", "out")]
    measure("predict, 10 tasks", "predict", folder / "known", *files)
    new.to_csv(folder / "new.csv", index=False)
    serving = ["-m", "experiments.cost.serving", folder / "known", folder / "new.csv"]
    subprocess.run([sys.executable, *map(str, serving)], check=True)
    one_task = table.sample(_MOST_SUPPORT + _MANY_QUERIES, replace=True, random_state=0).assign(
        task="new"
    )
    one_task[:_MOST_SUPPORT].to_csv(folder / "support.csv", index=False)
    one_task[_MOST_SUPPORT:].to_csv(folder / "query.csv", index=False)
    label = f"predict, {_MANY_QUERIES:,} queries on {_MOST_SUPPORT:,} support rows"
    measure(label, "predict", folder / "known", *files)


def scaling(folder: Path) -> None:
    """Measures `fit` on ten times the small table's tasks, and on tasks ten times as long."""
    table = planted("wave", "code", 10 * _TASKS, seed=0)
    repeated = pd.concat([table[: _TASKS * ROWS]] * 10)
    for label, rows in (
        (f"{10 * _TASKS:,} tasks of {ROWS}", table),
        (f"{_TASKS} tasks of {10 * ROWS}", repeated),
    ):
        rows.to_csv(file := folder / f"{len(set(rows.task))}.csv", index=False)
        _measure_fit(f"fit, {label} rows", file)


def large(folder: Path) -> None:
    """Measures the loading of two wide tables, and `fit` on the larger one."""
    for rows in (_MOST_ROWS // 10, _MOST_ROWS):
        file = folder / f"{rows}.csv"
        in_own_process(_write_wide_table, file, rows)
        seconds = in_own_process(_loading_seconds, file)
        print(f"loading {rows:,} rows of {_COLUMNS} columns: {seconds:.1f} s", flush=True)
    _measure_fit(f"fit, {_MOST_ROWS:,} rows", file)


def _measure_fit(label: str, file: Path) -> None:
    """Measures `metadeconf fit` on a generated table, with a work directory beside the file."""
    measure(label, "fit", file, "--task=task", "--target=y", f"--workdir={file.with_suffix('')}")


def _write_wide_table(file: Path, rows: int) -> None:
    """Writes a CSV file of linear tasks, padded to `_COLUMNS` with columns of noise."""
    table = planted("linear", "nothing", rows // ROWS, seed=0)
    noise = np.random.default_rng(0).normal(size=(rows, _COLUMNS - table.shape[1]))
    csv.write_csv(pa.table(table.join(pd.DataFrame(noise).add_prefix("noise")).round(5)), file)


def _loading_seconds(file: Path) -> float:
    """Times all that `fit` does before it fits the first method."""
    # It imports JAX, and a command's peak memory would count that of the process that started it.
    from metadeconf.auto.dataset.loading import load_dataset, open_data

    started = time.perf_counter()
    settings = Settings(task="task", target="y")
    load_dataset(open_data(file, settings), settings)
    return time.perf_counter() - started


STUDIES = {"small": small, "scaling": scaling, "large": large}


def main(arguments: Sequence[str]) -> None:
    """Runs the chosen studies in a temporary folder, with an empty cache."""
    define = Flags("cost")
    define.words("tables", f"A comma list of {', '.join(STUDIES)}.", ",".join(STUDIES))
    with short_errors(), tempfile.TemporaryDirectory() as folder:
        os.environ["METADECONF_CACHE"] = f"{folder}/cache"  # Earlier runs must not help this one.
        for name in define.parse(arguments, __doc__).tables:
            require_choice("table", name, STUDIES)
            STUDIES[name](Path(folder))
