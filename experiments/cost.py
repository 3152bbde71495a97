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
from experiments.timing.processes import in_own_process, peak_bytes
from metadeconf.auto.dataset.settings import Settings
from metadeconf.base.errors import require, require_choice, short_errors

_TASKS, _SHOTS = 200, 10
_MOST_SUPPORT, _MANY_QUERIES = 2000, 10_000
_MOST_ROWS, _COLUMNS = 1_000_000, 50


def measure(label: str, *arguments: object) -> None:
    """Runs the command in a new process, so that its imports count."""
    command = [sys.executable, "-m", "metadeconf", *map(str, arguments)]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    require(status == 0, f"{' '.join(command)} failed.")
    seconds = time.perf_counter() - started
    print(f"{label}: {seconds:.2f} s, {peak_bytes(usage) / 1e9:.2f} GB", flush=True)


def small(folder: Path) -> None:
    table = planted("wave", "code", _TASKS + 10, seed=0)
    known, new = table[: _TASKS * ROWS], table[_TASKS * ROWS :]
    early = new.index % ROWS < _SHOTS
    for name, part in (("known", known), ("support", new[early]), ("query", new[~early])):
        part.to_csv(folder / f"{name}.csv", index=False)
    _measure_fit(f"fit, {_TASKS} tasks of {ROWS} rows", folder / "known.csv")
    files = [f"--{name}={folder / name}.csv" for name in ("support", "query", "out")]
    measure("predict, 10 tasks", "predict", folder / "known", *files)
    new.to_csv(folder / "new.csv", index=False)
    serving = ["-m", "experiments.timing.serving", folder / "known", folder / "new.csv"]
    subprocess.run([sys.executable, *map(str, serving)], check=True)
    one_task = table.sample(_MOST_SUPPORT + _MANY_QUERIES, replace=True, random_state=0).assign(
        task="new"
    )
    one_task[:_MOST_SUPPORT].to_csv(folder / "support.csv", index=False)
    one_task[_MOST_SUPPORT:].to_csv(folder / "query.csv", index=False)
    label = f"predict, {_MANY_QUERIES:,} queries on {_MOST_SUPPORT:,} support rows"
    measure(label, "predict", folder / "known", *files)


def scaling(folder: Path) -> None:
    """Ten times the tasks and ten times the rows, beside `small`'s table."""
    table = planted("wave", "code", 10 * _TASKS, seed=0)
    repeated = pd.concat([table[: _TASKS * ROWS]] * 10)
    for label, rows in (
        (f"{10 * _TASKS:,} tasks of {ROWS}", table),
        (f"{_TASKS} tasks of {10 * ROWS}", repeated),
    ):
        rows.to_csv(file := folder / f"{len(set(rows.task))}.csv", index=False)
        _measure_fit(f"fit, {label} rows", file)


def large(folder: Path) -> None:
    for rows in (_MOST_ROWS // 10, _MOST_ROWS):
        file = folder / f"{rows}.csv"
        in_own_process(_write_wide_table, file, rows)
        seconds = in_own_process(_loading_seconds, file)
        print(f"loading {rows:,} rows of {_COLUMNS} columns: {seconds:.1f} s", flush=True)
    _measure_fit(f"fit, {_MOST_ROWS:,} rows", file)


def _measure_fit(label: str, file: Path) -> None:
    measure(label, "fit", file, "--task=task", "--target=y", f"--workdir={file.with_suffix('')}")


def _write_wide_table(file: Path, rows: int) -> None:
    table = planted("linear", "nothing", rows // ROWS, seed=0)
    noise = np.random.default_rng(0).normal(size=(rows, _COLUMNS - table.shape[1]))
    csv.write_csv(pa.table(table.join(pd.DataFrame(noise).add_prefix("noise")).round(5)), file)


def _loading_seconds(file: Path) -> float:
    """All that `fit` does before it fits the first method."""
    # It imports JAX, and a command's peak memory would count that of the process that started it.
    from metadeconf.auto.dataset.loading import load_dataset, open_data

    started = time.perf_counter()
    settings = Settings(task="task", target="y")
    load_dataset(open_data(file, settings), settings)
    return time.perf_counter() - started


STUDIES = {"small": small, "scaling": scaling, "large": large}


def main(arguments: Sequence[str]) -> None:
    define = Flags("cost")
    define.words("tables", f"A comma list of {', '.join(STUDIES)}.", ",".join(STUDIES))
    with short_errors(), tempfile.TemporaryDirectory() as folder:
        os.environ["METADECONF_CACHE"] = f"{folder}/cache"  # Earlier runs must not help this one.
        for name in define.parse(arguments, __doc__).tables:
            require_choice("table", name, STUDIES)
            STUDIES[name](Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
