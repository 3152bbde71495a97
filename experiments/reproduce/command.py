"""Runs the cells of the paper's tables, and says which of its claims hold.

python -m experiments.reproduce --table=table1 --budget=cpu --workdir=runs/paper

Run the same command again to resume, and to try failed cells once more.
"""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

import metadeconf as md
from experiments.harness.flags import Flags
from experiments.harness.processes import Processes
from experiments.reproduce.budgets import BUDGETS
from experiments.reproduce.cells import AnyCell
from experiments.reproduce.methods import READINGS
from experiments.reproduce.pages import read_manual, update_manual, write_pages
from experiments.reproduce.records import Record, read_record, write_record
from experiments.reproduce.running import run_cell
from experiments.reproduce.study import Study
from experiments.reproduce.tables import TABLES
from metadeconf.tools import require, require_choice, short_errors


def define_flags() -> Flags:
    """Defines the flags that choose the tables, the budget and how the cells are run."""
    define = Flags("reproduce")
    define.words("table", f"all, or a comma list of {', '.join(TABLES)}.")
    define.choice("budget", "A few steps, two cores' worth, or the full settings.", list(BUDGETS))
    define.path("workdir", "The folder for runs, tables and plots.", "runs/reproduce")
    define.path("results", "The folder for the cells' result files; by default --workdir/cells.")
    define.choice("reading", "How to read what the paper leaves open.", list(READINGS))
    define.switch("core", "Run only the cells that the verdicts call for.")
    define.count(
        "jobs",
        "Cells to run at once, each on one device, and on its own GPU if there are enough.",
        1,
    )
    define.count("machines", "How many machines share the cells.", 1)
    define.count("machine", "This one's place, from 0. It takes every --machines-th cell.", 0, 0)
    define.switch("list", "Show this machine's cells and their flags, and run none.")
    define.switch("report_only", "Write the tables from the result files, and run nothing.")
    define.path("manual", "A page whose generated tables to bring up to date.")
    return define


def run_cells(study: Study, cells: Mapping[AnyCell, str], folder: Path, jobs: int) -> None:
    """Runs `jobs` cells at a time, and writes each one's result file as it finishes."""
    processes = Processes(folder, jobs)

    def finish(cell: AnyCell) -> Record:
        record = run_cell(cell, processes)
        if not processes.stopped:  # An interruption is no failure.
            write_record(study.folder, cell, record)
        return record

    with ThreadPoolExecutor(jobs) as pool:
        started = {pool.submit(finish, cell): label for cell, label in cells.items()}
        try:
            for count, future in enumerate(as_completed(started), 1):
                state = _state(future.result())
                print(f"{count}/{len(cells)} {started[future]}: {state}", flush=True)
        except BaseException:
            processes.stop()
            raise


def _state(record: Record | None) -> str:
    """Says in words whether a cell has not run, has failed or is done."""
    if record is None:
        return "not run"
    return (
        f"failed. {record.failure}"
        if record.failure
        else f"done in {record.seconds:.0f} s, not counting any work before a resume"
    )


def _flags_of(cell: AnyCell, record: Record | None) -> Sequence[str]:
    """Returns a cell's flags. Once its search has ended, they are those of the chosen run."""
    chosen: Any = record and record.chosen
    return cell.arguments(chosen, 0) if chosen else cell.flags


def _table_names(flags: FlagValues) -> list[str]:
    """Returns the names in `--table`, with "all" expanded."""
    require(flags.table, f"Give --table: all, or a comma list of {', '.join(TABLES)}.")
    for name in flags.table:
        require_choice("table", name, ("all", *TABLES))
    return list(TABLES) if "all" in flags.table else flags.table


def _writable(folder: Path) -> Path:
    """Creates the folder and returns it, or raises `InputError`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise md.InputError(
            f"Cannot write to {folder} ({error.strerror}); name another."
        ) from error
    return folder


def main(arguments: Sequence[str]) -> None:
    """Runs the cells that have no result yet, and then writes the tables, plots and verdicts."""
    with short_errors():
        flags = define_flags().parse(arguments, __doc__)
        names, workdir = _table_names(flags), Path(flags.workdir).absolute()
        require(flags.machine < flags.machines, "Give a --machine below --machines.")
        results = Path(flags.results or workdir / "cells")
        study = Study(flags.budget, results, flags.reading)
        every = study.cells([TABLES[name] for name in names], flags.core)
        cells = dict(list(every.items())[flags.machine :: flags.machines])
        records = {cell: read_record(study.folder, cell) for cell in cells}
        if flags.list:
            with contextlib.suppress(BrokenPipeError):  # A reader such as `head` has had enough.
                for cell, label in cells.items():
                    found = records[cell]
                    print(f"{cell.name} ({label}): {_state(found)}\n   ", *_flags_of(cell, found))
            return
        require(
            not flags.report_only or any(study.folder.glob("*.json")),
            f"{study.folder} has no result files; check --results and --budget.",
        )
        if flags.manual:  # A wrong path should not wait for hours of training.
            read_manual(Path(flags.manual))
        pages = _writable(workdir / flags.budget)
        due = {cell: cells[cell] for cell, found in records.items() if not found or found.failure}
        if not flags.report_only:
            _writable(study.folder)
            print(f"{len(due)} of {len(cells)} cells to run. Logs go to {pages}/runs.", flush=True)
            run_cells(study, due, pages / "runs", flags.jobs)
        write_pages(study, names, pages)
        if flags.manual:
            update_manual(study.under("primary"), Path(flags.manual))
        print(f"Tables, plots and claims.md are in {pages}")
        failed = sum(bool((found := read_record(study.folder, c)) and found.failure) for c in due)
        if failed and not flags.report_only:
            sys.exit(f"{failed} of {len(cells)} cells failed.")
