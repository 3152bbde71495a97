"""Runs a cell through its ordinary experiment: the search, then the other seeds."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from experiments.harness.processes import Results, RunFailed, Runner
from experiments.reproduce.cells import AnyCell
from experiments.reproduce.comparisons import sign_of
from experiments.reproduce.records import Record


def run_cell(cell: AnyCell, run: Runner) -> Record:
    """Runs a cell's search and seeds, and returns its record, which may be a failure.

    A value that diverges under any seed gives way to the next best. Other faults fail the cell,
    since they say nothing about the value.
    """
    started = time.perf_counter()
    try:
        record = _search_and_repeat(cell, run)
    except RunFailed as error:
        record = Record(failure=str(error))
    return record._replace(seconds=round(time.perf_counter() - started))


def _search_and_repeat(cell: AnyCell, run: Runner) -> Record:
    """Runs the search under seed 0, and then the best value that trains under all the seeds."""
    tried: dict[Any, Results | None] = {}

    def under(value: Any, seed: int) -> Results | None:
        return run(cell.experiment, cell.arguments(value, seed))

    def merit(value: Any) -> float:
        tried[value] = under(value, 0)
        return _merit(tried[value])

    if not cell.values:
        return _record([only]) if (only := under(None, 0)) else Record(failure="It diverged.")
    cell.search(merit)
    firsts = {value: results for value, results in tried.items() if results}
    search = {value: _validation(tried[value]) for value in sorted(tried)}
    for value in sorted(firsts, key=lambda value: -_merit(firsts[value])):
        runs = [firsts[value]]
        while len(runs) < cell.seeds and (results := under(value, len(runs))):
            runs.append(results)
        if len(runs) == cell.seeds:
            return _record(runs)._replace(search=list(search.items()), chosen=value)
        search[value] = None
    raise RunFailed("Training diverged with every value of the search.")


def _merit(results: Results | None) -> float:
    """Returns the validation score, signed so that higher is better. A diverged run gets -inf."""
    return sign_of(results["metric"]) * results["validation"]["mean"] if results else -math.inf


def _validation(results: Results | None) -> float | None:
    """Returns the rounded validation score, or None for a run that diverged."""
    return _rounded(results["validation"]["mean"], 5) if results else None


def _record(runs: Sequence[Results]) -> Record:
    """Combines the seeds' runs into a record, for both the best and the last step."""
    best = _test_fields(runs, [results.get("best_step") for results in runs])
    last = best
    if "last" in runs[0]:
        steps = [results["history"][-1]["step"] for results in runs]
        last = _test_fields([results["last"] for results in runs], steps)
    return Record(metric=runs[0]["metric"], **best, last={} if last == best else last)


def _test_fields(tests: Sequence[Results], steps: Sequence[int | None]) -> dict[str, Any]:
    """Returns a record's `seeds` and `scores`, or a `failure` if a test score is not finite."""
    scores = np.array([results["test_scores"] for results in tests], float).mean(0)
    if not np.isfinite(scores).all():
        return {"failure": "Adaptation diverged on a test task."}
    seeds = [
        {
            "step": step,
            "test": _rounded(results["test"]["mean"], 5),
            "verdict": results.get("verdict"),
            "before": results["audit"]["train"]["before"] if "audit" in results else None,
            **_curve(results.get("history", ())),
        }
        for results, step in zip(tests, steps, strict=True)
    ]
    return {"seeds": seeds, "scores": [_rounded(score, 3) for score in scores]}


def _curve(history: Sequence[Results]) -> dict[str, Any]:
    """Returns a seed's `curve` entry, which only a run with --track has."""
    points = [
        [record["step"], _rounded(record["test"], 3), _rounded(record["train_before"], 3)]
        for record in history
        if None not in (record.get("test"), record.get("train_before"))
    ]
    return {"curve": points} if points else {}


def _rounded(value: float, digits: int) -> float:
    """Rounds to significant digits, which keeps the result files small."""
    return float(f"{value:.{digits}g}")
