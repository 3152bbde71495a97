"""`fit`: from a user's data to a work directory."""

import dataclasses
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from metadeconf.auto.dataset.loading import load_dataset
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.folder import CANDIDATES, OWN_NAMES, record_source
from metadeconf.auto.io.reading import Source
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.selection.candidates import check_method
from metadeconf.auto.selection.final_test import final_test
from metadeconf.auto.selection.results import Results
from metadeconf.auto.selection.search import Search
from metadeconf.data.cache import digest
from metadeconf.errors import require
from metadeconf.training.workdir import Workdir


def fit(
    data: Source,
    *,
    workdir: str | os.PathLike[str],
    target: str | None = None,
    task: str | None = None,
    shots: int | None = None,
    smiles: str | None = None,
    method: str = "auto",
    steps: int | None = None,
    seed: int = 0,
    objective: str | None = None,
    ignore: str | Iterable[str] = (),
    categorical: str | Iterable[str] = (),
    order: str | None = None,
    group: str | None = None,
    minutes: float | None = None,
    ways: int | None = None,
    image_size: int = 32,
    decimal: str | None = None,
) -> Results:
    """Fits a model that adapts to a new task, and scores it on tasks that it never saw.

    The same call again resumes an interrupted fit, or returns a finished one's results.

    Args:
        data: A DataFrame; a CSV, TSV, Parquet, xlsx or npz file; or a folder of images per class.
        workdir: Where the model and the results go.
        target: The column to predict.
        task: The column that names each row's task. Without it, whole classes are held out.
        shots: How many labelled rows a new task will have; per class, without `task`.
        smiles: A column of molecules.
        method: "auto", or a name such as "maml", "paper" or "gp+swap".
        steps: Outer steps for each meta-learner. Given alone, they lift the time limit.
        seed: Decides the split, the episodes and the initial weights.
        objective: "regression" or "classification", if the target's values would mislead.
        ignore: Columns that are not inputs.
        categorical: Columns whose numbers are codes, not amounts.
        order: A column of numbers or dates. The support set is then a task's earliest rows.
        group: A column. Tasks that share a value of it stay in one split.
        minutes: The time for fitting all methods; 4 by default.
        ways: Without `task`, the classes in a task; 5 by default.
        image_size: The side to which images are scaled.
        decimal: "point" or "comma", for a file that leaves its decimal mark in doubt.
    """
    settings = Settings(
        target=_name(target),
        task=_name(task),
        shots=shots,
        smiles=_name(smiles),
        method=method,
        steps=steps,
        seed=seed,
        objective=objective,
        ignore=_names(ignore),
        categorical=_names(categorical),
        order=_name(order),
        group=_name(group),
        minutes=minutes,
        ways=ways,
        image_size=image_size,
        decimal=decimal,
    )
    named = None if str(method).lower() == "auto" else Method.named(method)
    folder = _free_or_resumable(Path(workdir).expanduser(), settings)
    dataset = load_dataset(data, settings)
    if named:
        check_method(named, dataset)
    tasks = dataset.tasks
    episodes = [rows.x for trial in dataset.trials.values() for rows in trial.episodes]
    fingerprint = digest(dataset.stored, tasks.labels, tasks.owners, tasks.target, *episodes)
    with folder.claimed(fingerprint):
        record_source(folder.path, data)
        if not folder.results.exists():
            search = Search(dataset, settings, folder.path / CANDIDATES, _say)
            chosen = search.run(named)
            if not folder.model.exists():
                chosen.model.save(folder.model)
            final_test(dataset, search, chosen).save(folder.results)
    return Results.load(folder.results)


def _free_or_resumable(path: Path, settings: Settings) -> Workdir:
    plain = {
        name: value.item() if hasattr(value, "item") else value
        for name, value in dataclasses.asdict(settings).items()
    }
    folder = Workdir(path, {"experiment": "metadeconf fit", **plain})
    for name in () if folder.manifest.exists() else OWN_NAMES:
        require(
            not (path / name).exists(),
            f"{path} holds {name}, which would be overwritten; choose another --workdir.",
        )
    return folder


def _name(column: object) -> str | None:
    return None if column is None else str(column)


def _names(columns: str | Iterable[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(map(str, columns))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
