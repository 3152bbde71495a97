"""Measures `metadeconf fit` and `audit` on generated tables, where the truth is known.

python -m experiments.shortcuts --study=audit --workdir=runs/shortcuts
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from absl.flags import FlagValues

from experiments.datasets.planted import (
    FAMILIES,
    HARMLESS,
    SHORTCUTS,
    added_columns,
    planted,
    with_new_tasks,
)
from experiments.harness.flags import Flags
from experiments.shortcuts.audits import (
    STEPS,
    Record,
    audited_maml,
    audits_beside_truth,
    cached_record,
    detection_summary,
    in_percent,
)
from metadeconf import auto
from metadeconf.tools import digest, require_choice, short_errors


def study_audit(flags: FlagValues, problems: list[list[str]]) -> None:
    """Sets plain MAML's audit beside the true cost, which is that on many new tasks."""
    rows = []
    for family, extra in problems:
        if extra not in SHORTCUTS:
            continue
        seed = int(digest(family, flags.seed), 16)
        # A range also moves the inputs that matter, so the table without its idle columns is not
        # the one with nothing added.
        plain = "range" if extra == "range" else "nothing"
        added = added_columns(family, extra)
        fits = [
            [
                _audited(flags, family, variant, flags.tasks, seed, fit, ignore)
                for fit in range(flags.fits)
            ]
            for variant, ignore in ((extra, []), (plain, added * (plain == extra)))
        ]
        rows += [
            {"table": f"{family}:{extra}"} | row
            for row in audits_beside_truth(fits[0], fits[1], added)
        ]
    frame = pd.DataFrame(rows)
    print(f"{in_percent(frame)}\n\n{detection_summary(frame)}")


def study_false_alarms(flags: FlagValues, problems: list[list[str]]) -> None:
    """Counts plain MAML's verdicts on tables of several sizes that have no shortcut."""
    verdicts = []
    for (family, extra), tasks in itertools.product(problems, map(int, flags.sizes)):
        if extra in HARMLESS:
            seed = int(digest(family, extra, tasks, flags.seed), 16)
            verdict = _audited(flags, family, extra, tasks, seed, 0, [])["verdict"]
            verdicts.append({"tasks": tasks, "verdict": verdict})
            print(f"{family}:{extra}, {tasks} tasks: {verdict}", flush=True)
    frame = pd.DataFrame(verdicts)
    print(f"\n{pd.crosstab(frame.tasks, frame.verdict, margins=True)}")


def study_auto(flags: FlagValues, problems: list[list[str]]) -> None:
    """Prints how well the default `fit` does on each table.

    With a shortcut, that is the share it closes of the gap between plain MAML and MAML without the
    shortcut. Otherwise, it is its distance from the candidate that does best on the test tasks.
    """
    for family, extra in problems:
        results = _fit(flags, family, extra, "auto")
        errors = {
            candidate["method"]: _error(results, candidate["test"]["mean"])
            for candidate in results.candidates
        }
        chosen, leader = errors.pop(results.method), next(iter(results.weights))
        text = f"{family}:{extra}: the blend, led by {leader}, has an error of {chosen:.4g}"
        if extra in SHORTCUTS:
            removed = _error(results, _fit(flags, family, extra, "maml", removed=True).test.mean)
            closed = (errors["maml"] - chosen) / (errors["maml"] - removed)
            text += f", plain MAML {errors['maml']:.4g}, and MAML without the shortcut "
            text += f"{removed:.4g}: {closed:.0%} of the gap is closed"
        else:
            best = min(errors, key=errors.__getitem__)
            text += f", {chosen / errors[best] - 1:+.1%} from that of the best method, {best}"
        covered = f"; intervals cover {results.coverage.mean:.1%}" if results.coverage else ""
        print(f"{text}{covered}.", flush=True)


def _fit(
    flags: FlagValues, family: str, extra: str, method: str, removed: bool = False
) -> auto.Results:
    """Fits a generated table. With `removed`, it has the same tasks without the extra's columns."""
    seed = int(digest(family, extra, flags.seed), 16)
    table = planted(family, "nothing" if removed else extra, flags.tasks, seed)
    name = f"{family}-{extra}-{flags.seed}-{method}{'-removed' * removed}"
    return auto.fit(
        table,
        task="task",
        target="y",
        workdir=Path(flags.workdir, name),
        method=method,
        shots=flags.shots,
        steps=flags.steps,
        verbose=False,
    )


def _audited(
    flags: FlagValues, family: str, extra: str, tasks: int, seed: int, fit: int, ignore: list[str]
) -> Record:
    """Returns plain MAML's audit and true error. `seed` draws the table, and `fit` seeds MAML."""

    def fitted() -> Record:
        table = with_new_tasks(family, extra, tasks, seed, flags.shots)
        return audited_maml(table, fit, flags.steps or STEPS, ignore=ignore)

    name = f"{family}-{extra}-{tasks}-{digest(seed, fit, ignore, flags.shots, flags.steps)}.json"
    return cached_record(Path(flags.workdir, name), fitted)


def _error(results: auto.Results, score: float) -> float:
    """Turns an accuracy into an error rate, and leaves other scores as they are."""
    return 1 - score if results.metric == "accuracy" else score


STUDIES = {"audit": study_audit, "false_alarms": study_false_alarms, "auto": study_auto}


def main(arguments: Sequence[str]) -> None:
    """Runs one study on the chosen pairs of a task family and an extra."""
    define = Flags("shortcuts")
    define.choice("study", "What to measure.", list(STUDIES))
    define.path(
        "workdir", "Holds a folder for each fit, so that a study resumes.", "runs/shortcuts"
    )
    define.words("problems", "A comma list of FAMILY:EXTRA; all pairs if unset.")
    define.count("seed", "Decides the tables.", 0, least=0)
    define.count("tasks", "The tasks in a table.", 200)
    define.words("sizes", "The tasks in the tables of false_alarms.", "15,30,50,100,200")
    define.count("fits", "The seeds under which the audit study fits each table.", 2)
    define.count("shots", "Support rows.", 5)
    define.count("steps", "Outer steps; those of a default metadeconf fit if unset.")
    with short_errors():
        flags = define.parse(arguments, __doc__)
        everything = [":".join(pair) for pair in itertools.product(FAMILIES, SHORTCUTS | HARMLESS)]
        for problem in flags.problems or ():
            require_choice("problem", problem, everything)
        STUDIES[flags.study](
            flags, [problem.split(":") for problem in flags.problems or everything]
        )
