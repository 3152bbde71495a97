"""Measures `metadeconf fit` and `audit` on generated tables, where the truth is known.

python -m experiments.shortcuts --study=audit --workdir=runs/shortcuts
"""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from absl.flags import FlagValues

from experiments.datasets.planted import FAMILIES, HARMLESS, SHORTCUTS, planted
from experiments.harness.flags import Flags
from metadeconf import auto
from metadeconf.base.errors import require_choice, short_errors
from metadeconf.data.cache import digest


def study_audit(flags: FlagValues, problems: list[list[str]]) -> None:
    """Plain MAML's verdict should be "memorized" if there is a shortcut, and only then."""
    right: dict[bool, list[bool]] = {True: [], False: []}
    for family, extra in problems:
        verdict = _fit(flags, family, extra, "maml").audits["maml"]["verdict"]
        right[extra in SHORTCUTS].append((verdict == "memorized") == (extra in SHORTCUTS))
        print(f"{family}:{extra}: {verdict}", flush=True)
    for shortcut, words in ((True, "With a shortcut"), (False, "Without one")):
        print(f"{words}: {sum(right[shortcut])} of {len(right[shortcut])} right.")


def study_auto(flags: FlagValues, problems: list[list[str]]) -> None:
    """With a shortcut, the share of the gap to MAML without it that is closed. Otherwise, how far
    the choice is from the candidate that turns out best on test tasks."""
    for family, extra in problems:
        results = _fit(flags, family, extra, "auto")
        errors = {
            some["method"]: _error(results, some["test"]["mean"]) for some in results.candidates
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


def _error(results: auto.Results, score: float) -> float:
    return 1 - score if results.metric == "accuracy" else score


STUDIES = {"audit": study_audit, "auto": study_auto}


def main(arguments: Sequence[str]) -> None:
    define = Flags("shortcuts")
    define.choice("study", "What to measure.", list(STUDIES))
    define.path(
        "workdir", "Holds a folder for each fit, so that a study resumes.", "runs/shortcuts"
    )
    define.words("problems", "A comma list of FAMILY:EXTRA; all pairs if unset.")
    define.count("seed", "Decides the tables.", 0, least=0)
    define.count("tasks", "The tasks in a table.", 200)
    define.count("shots", "Support rows.", 5)
    define.count("steps", "Outer steps; those of metadeconf fit if unset.")
    with short_errors():
        flags = define.parse(arguments, __doc__)
        everything = [":".join(pair) for pair in itertools.product(FAMILIES, SHORTCUTS | HARMLESS)]
        for problem in flags.problems or ():
            require_choice("problem", problem, everything)
        STUDIES[flags.study](flags, [some.split(":") for some in flags.problems or everything])


if __name__ == "__main__":
    main(sys.argv[1:])
