"""Scores `metadeconf fit` with its pretrained encoders, beside the nearest class mean.

python -m experiments.encoders --workdir=runs/encoders

It fits the training and validation classes, and scores 5-way tasks of the test classes. The study
"speed" times the encoders beside transformers, and needs the peers extra and an idle machine.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import metadeconf as md
from experiments.datasets import cifar_fs
from experiments.datasets.downloads import data_folder
from experiments.datasets.sources import reading
from experiments.datasets.tables import read_columns
from experiments.encoders import timing
from experiments.harness.flags import Flags
from metadeconf import auto
from metadeconf.auto.dataset.batches import in_batches
from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.io.reading import CLASS, Source, open_table
from metadeconf.auto.model import storage
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.prototypes import Prototypes
from metadeconf.tools import require_choice, short_errors

# Test tasks have the usual few-shot size: this many classes, with this many queries in each.
_WAYS, _QUERIES = 5, 15


def images(data_dir: Path, folder: Path) -> tuple[Source, Source, dict[str, Any]]:
    """Unpacks CIFAR-FS, and returns the known classes, the test classes and `fit`'s options."""
    cifar_fs.unpack(data_dir, folder)
    return folder / "known", folder / "test", {}


def texts(data_dir: Path, folder: Path) -> tuple[Source, Source, dict[str, Any]]:
    """Returns Banking77's known intents, its test intents and `fit`'s options.

    Every third intent, in sorted order, is for the test.
    """
    table = questions(data_dir)
    is_test = table[CLASS].isin(sorted(set(table[CLASS]))[2::3])
    return table[~is_test], table[is_test], {"target": CLASS, "text": "text"}


def questions(data_dir: Path) -> pd.DataFrame:
    """Reads all of Banking77's questions, with their intents as the classes."""
    with reading(data_dir, "train.csv and test.csv, with the columns text and category.") as source:
        files = (
            source.optional(rf"{name}\.csv\.gz") or source.required(f"{name}.csv")
            for name in ("train", "test")
        )
        parts = [read_columns(file, ("text", "category")) for file in files]
    return pd.concat(parts, ignore_index=True).rename(columns={"category": CLASS})


DATA: dict[str, Callable[..., Any]] = {"cifar_fs": images, "banking77": texts}


def accuracies(folder: Path, test: Source, shots: int, tasks: int) -> dict[str, str]:
    """Scores a stored fit and the nearest class mean on the same tasks."""
    model, table = storage.stored_model(folder), open_table(test, "The test classes", [])
    stored, classes = model.schema.read(table)[0], table.cells(CLASS).to_numpy(str)
    sampler = md.data.class_sampler(
        np.arange(len(stored)), classes, ways=_WAYS, shots=shots, queries=_QUERIES
    )
    drawn = jax.device_get(sampler.sample(jax.random.key(0), tasks))
    episodes = Episodes._make(Rows(x, y, np.ones(y.shape, bool)) for x, y, *_ in drawn)

    def accuracy(predictor: Predictor) -> np.ndarray:
        batches = in_batches(model.schema, stored, episodes)
        chances = np.concatenate([predictor.predict(batch).mean() for batch in batches])
        return 100 * (chances.argmax(-1) == episodes.query.y).mean(1)

    fitted, nearest = accuracy(model.predictor), accuracy(Prototypes(_WAYS))
    scores = {"fit": fitted, "nearest class mean": nearest, "paired gain": fitted - nearest}
    return {name: str(md.Estimate.of(values)) for name, values in scores.items()}


def main(arguments: Sequence[str]) -> None:
    """Fits each data set at 1 and 5 shots, and prints the accuracies on its test classes."""
    define = Flags("encoders")
    define.path("workdir", "Holds the images and the fits.", "runs/encoders")
    define.path(
        "data_dir", "Holds the folders cifar_fs and banking77; by default $METADECONF_DATA."
    )
    define.words("studies", f"A comma list of {', '.join(DATA)}, speed.", ",".join(DATA))
    define.text("method", "As in metadeconf fit.", "auto")
    define.text("encoder", "As in metadeconf fit.")
    define.count("test_tasks", "Tasks for each figure.", 1000, least=2)
    with short_errors():
        flags = define.parse(arguments, __doc__)
        root = data_folder(flags.data_dir, "")
        for study in flags.studies:
            require_choice("study", study, [*DATA, "speed"])
        for study in filter(DATA.__contains__, flags.studies):
            known, test, roles = DATA[study](root / study, Path(flags.workdir, study))
            roles |= {"method": flags.method, "encoder": flags.encoder, "verbose": False}
            for shots in (1, 5):
                folder = Path(flags.workdir, f"{study}-{shots}")
                weights = auto.fit(known, workdir=folder, shots=shots, **roles).weights
                scores = accuracies(folder, test, shots, flags.test_tasks)
                print(f"{study}, {shots}-shot: {scores}; the blend: {weights}", flush=True)
        if "speed" in flags.studies:
            print(timing.rates(questions(root / "banking77").text.tolist()).round(1).to_string())
