"""Scores `metadeconf suggest` beside simple policies, Optuna and BayBE.

python -m experiments.searches --data_dir=DIR --workdir=runs/searches
"""

import functools
import importlib.util
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl.flags import FlagValues
from scipy import stats

import metadeconf as md
from experiments.datasets.downloads import data_folder
from experiments.datasets.grouped_tables import grouped_tables
from experiments.datasets.searches import Searches, regrets, search_tables
from experiments.harness.flags import Flags
from experiments.searches.active_learning import study_learning, study_screening
from experiments.searches.peers import PEERS, WITH_TRANSFER
from experiments.searches.policies import COLD, POLICIES, TRANSFERRING, Policy
from experiments.searches.timing import study_speed
from experiments.shortcuts.audits import Record, cached_record
from metadeconf import auto
from metadeconf.tools import require_choice, short_errors

SUGGEST = "suggest"
# A search has this many trials, and twice as many where the known tasks mislead. Like the number of
# seeds, they are round choices.
_TRIALS, _REVERSED_TRIALS = 10, 20
# The simple policies' scores are averaged over this many seeds.
_SEEDS = 5
_VARIANTS = {"reversed": Searches.reversed, "scarce": Searches.scarce}
_LEARNED_TABLES = ("remifentanil", "parkinsons", "school", "spotify")


def suggest_regrets(table: Searches, folder: Path, trials: int) -> dict[str, float]:
    """Returns each new task's mean regret under `suggest`. All tasks search side by side."""
    roles = {"task": table.task, "target": table.target}
    results = auto.fit(table.known, workdir=folder, verbose=False, **roles)  # type: ignore[arg-type]
    pool, tried = table.new.drop(columns=table.target), table.new.index[:0]
    for _ in range(trials):
        tried = tried.append(results.suggest(support=table.new.loc[tried], candidates=pool).index)
    places = {name: rows.index.get_indexer(tried) for name, rows in table.new_tasks()}
    return {
        name: float(np.mean(regrets(rows[table.target], list(places[name][places[name] >= 0]))))
        for name, rows in table.new_tasks()
    }


def policy_regrets(
    policy: Policy, table: Searches, trials: int, seeds: int, tasks: slice
) -> Record:
    """Returns the mean regret under a policy, for each new task that the slice `tasks` selects."""

    def score(name: str, rows: pd.DataFrame, seed: int) -> float:
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        return float(np.mean(regrets(rows[table.target], policy(table, rows, trials, random))))

    return {
        name: np.mean([score(name, rows, seed) for seed in range(seeds)])
        for name, rows in list(table.new_tasks())[tasks]
    }


def scores_of(study: str, folds: list[Searches], stem: Path, peer_tasks: int) -> pd.DataFrame:
    """Returns each task's regret under each policy, and NaN where a peer was not run."""
    trials, parts = _REVERSED_TRIALS if study == "reversed" else _TRIALS, []
    for fold, whole in enumerate(folds):
        table = _VARIANTS[study](whole) if study in _VARIANTS else whole
        fit = Path(f"{stem}-{fold}{'-scarce' * (study == 'scarce')}")
        runs: list[tuple[str, str, Callable[[], Record]]] = [
            (
                name,
                "all",
                functools.partial(policy_regrets, policy, table, trials, _SEEDS, slice(None)),
            )
            for name, policy in POLICIES.items()
        ]
        runs += [
            (
                name,
                str(at),
                functools.partial(policy_regrets, policy, table, trials, 1, slice(at, at + 1)),
            )
            for name, (package, policy) in PEERS.items()
            for at in range(peer_tasks * (study == "regret"))
            if importlib.util.find_spec(package)
        ]
        runs.append((SUGGEST, "all", functools.partial(suggest_regrets, table, fit, trials)))
        scores: dict[str, Record] = {name: {} for name, *_ in runs}
        for name, part, run in runs:
            scores[name] |= cached_record(
                Path(f"{stem}-{fold}-{study}", f"{name}-{part}.json"), run
            )
        parts.append(pd.DataFrame(scores))
    return pd.concat(parts)


def summary(scores: dict[str, pd.DataFrame]) -> str:
    """Tabulates the mean regrets, and the ratio of `suggest`'s to each group's best rival."""
    groups = {
        "the best simple transfer": list(TRANSFERRING),
        "the cold process": [COLD],
        "the best peer without transfer": [name for name in PEERS if name != WITH_TRANSFER],
        "BayBE with transfer": [WITH_TRANSFER],
    }
    means = pd.DataFrame({name: by_task.dropna(axis=1).mean() for name, by_task in scores.items()})
    lines = [f"Mean regret, in percent\n{means.round(2).to_string()}"]
    if any(by_task.isna().any(axis=None) for by_task in scores.values()):
        shared = {
            f"{name} ({len(by_task.dropna())})": by_task.dropna().mean()
            for name, by_task in scores.items()
        }
        lines.append(
            f"On the tasks that the peers ran\n{pd.DataFrame(shared).round(2).to_string()}"
        )
    for words, rivals in groups.items():
        ratios, leads = [], []
        for by_task in (by_task for by_task in scores.values() if set(rivals) <= set(by_task)):
            paired = by_task[[SUGGEST, *rivals]].dropna()
            best = paired[paired[rivals].mean().idxmin()]
            ratios.append(paired[SUGGEST].mean() / best.mean())
            leads.append(str(md.Estimate.of((best - paired[SUGGEST]).to_numpy())))
        if ratios:
            lines.append(
                f"Over {words}: {stats.gmean(ratios):.2f}, the geometric mean of "
                f"{np.round(ratios, 2)}. The paired leads are {'; '.join(leads)}."
            )
    return "\n\n".join(lines)


def _on_searches(study: str, flags: FlagValues, data: Path, workdir: Path) -> str:
    """Runs a study of regret or of speed on the tables of past searches."""
    tables = search_tables(data / "searches", flags.split)
    for name in flags.tables or ():
        require_choice("table", name, tables)
    tables = {name: tables[name] for name in flags.tables or tables}
    if study == "speed":
        times = {
            name: study_speed(folds[0], workdir / f"{name}-0") for name, folds in tables.items()
        }
        return f"Median milliseconds\n{pd.DataFrame(times).to_string()}"
    return summary(
        {
            name: scores_of(study, folds, workdir / name, flags.peer_tasks)
            for name, folds in tables.items()
        }
    )


def _on_tables(study: str, flags: FlagValues, data: Path, workdir: Path) -> str:
    """Runs the study of active learning on the real tables."""
    tables, scores = grouped_tables(data / "tables"), {}
    for name in _LEARNED_TABLES:
        table = tables[name].for_validation() if flags.split == "validation" else tables[name]
        run = functools.partial(study_learning, table, workdir / name)
        scores[name] = cached_record(workdir / f"{name}-{study}.json", run)
    return f"Mean squared error\n{pd.DataFrame(scores).T.to_string(float_format='{:.4g}'.format)}"


def _on_molecules(study: str, flags: FlagValues, data: Path, workdir: Path) -> str:
    """Runs the study of screening on FS-Mol."""
    run = functools.partial(
        study_screening, data / "fsmol", Path(flags.workdir, "fsmol"), flags.split
    )
    actives = pd.DataFrame(cached_record(workdir / f"{study}.json", run))
    return f"Actives found\n{actives.to_string()}"


STUDIES = dict.fromkeys(("regret", "reversed", "scarce", "speed"), _on_searches)
STUDIES |= {"learn": _on_tables, "molecules": _on_molecules}


def main(arguments: Sequence[str]) -> None:
    """Runs the chosen studies, and prints each one's summary."""
    define = Flags("searches")
    define.path(
        "data_dir", "Holds the folders searches, tables and fsmol; see experiments/README.md."
    )
    define.path("workdir", "Holds each fit and its scores, so that a run resumes.", "runs/searches")
    define.words("studies", f"A comma list of {', '.join(STUDIES)}.", "regret,reversed")
    define.words("tables", "A comma list of tables of searches; all if unset.")
    define.count(
        "peer_tasks", "The new tasks of each fold that Optuna and BayBE search.", 3, least=0
    )
    define.choice(
        "split", "The tasks to score: the new ones, or known ones.", ("test", "validation")
    )
    with short_errors(), warnings.catch_warnings(action="ignore", category=auto.DataWarning):
        flags = define.parse(arguments, __doc__)
        for study in flags.studies:
            require_choice("study", study, STUDIES)
        data, workdir = data_folder(flags.data_dir, ""), Path(flags.workdir, flags.split)
        for study in flags.studies:
            print(f"\n# {study}\n\n{STUDIES[study](study, flags, data, workdir)}", flush=True)
