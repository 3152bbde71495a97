"""Reads what a fit stored in format 1, which held one method and left much of it to constants."""

from pathlib import Path
from typing import Any

import numpy as np

from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.loading import Dataset, split_scoring_sets
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.dataset.tasks import GivenTasks
from metadeconf.auto.io.table import Table
from metadeconf.auto.predictors.architecture import Architecture
from metadeconf.auto.predictors.archives import MANIFEST
from metadeconf.auto.predictors.members import Member
from metadeconf.auto.predictors.networks import Network
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.auto.predictors.references import Reference
from metadeconf.auto.selection.ensembles import Blend, Ensemble
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.base.errors import DamageError
from metadeconf.base.files import read_manifest
from metadeconf.data.cache import digest
from metadeconf.data.ragged import arranged
from metadeconf.training.storage import read_arrays, read_signature

_FIELDS = (
    "method",
    "schema",
    "target",
    "task_column",
    "shots",
    "preparation",
    "widening",
    "predictor",
)


def read_model(folder: Path) -> FittedModel:
    stored = dict(zip(_FIELDS, read_manifest(folder / MANIFEST, 1, *_FIELDS), strict=True))
    try:
        schema, target = (
            Schema.from_dict(stored["schema"] | {"times": []}),
            Target(**stored["target"]),
        )
        given = stored["predictor"]
        given.pop("cut_short", None)
        predictor = _network(folder, given) if "backbone" in given else Reference.from_dict(given)
        member = Member(_preparation(stored["preparation"], schema, target), predictor)
    except (KeyError, TypeError) as error:
        raise DamageError(f"{folder / MANIFEST} is damaged.") from error
    source = 0 if given.get("backbone") in ("gp", "mixture") else None
    ensembles = [Ensemble(stored["method"], [member])]
    blend = Blend(ensembles, interval_source=source, widening=[stored["widening"]])
    return FittedModel(schema, [target], stored["task_column"], stored["shots"], blend)


def data_digest(model: FittedModel, table: Table, dataset: Dataset) -> str:
    """Returns the digest by which the work directory of `model` knows its data, if that is
    `table`."""
    tasks, (target,) = dataset.tasks, model.targets
    if (
        isinstance(tasks, GivenTasks) and tasks.times is not None
    ):  # Only the support rows were kept in order.
        tasks = tasks.with_rows(arranged(tasks.owners, tasks.times, tasks.shots, dataset.seed))
    labels = (
        np.nan_to_num(target.read(table, tasks.owners >= 0)[0])
        if model.task_column
        else tasks.labels
    )
    described = (repr(target).rpartition(", values=")[0] + ")").encode()
    episodes = [
        rows.x
        for scoring_set in split_scoring_sets(tasks, dataset.seed).values()
        for rows in scoring_set.episodes
    ]
    return digest(model.schema.read(table)[0], labels, tasks.owners, described, *episodes)


def _preparation(stored: dict[str, Any], schema: Schema, target: Target) -> Preparation:
    columns: tuple[Any, Any, Any] = (None, None, None)
    if not schema.image_size:
        kept, factors = np.arange(schema.row_shape[0]), np.ones(schema.row_shape, np.float32)
        factors[stored["inputs"]] = np.reciprocal(stored["input_spreads"])
        factors[stored["dropped"]] = 0
        columns = kept, factors, np.isin(kept, stored["inputs"]).astype(np.float32)
    spread = stored["label_spread"]
    labels = np.array([spread or 1], np.float32), np.array(spread is not None, np.float32)
    return Preparation(*columns, *labels, ratings=None, ways=target.ways, targets=(0,), spare=0)


def _network(folder: Path, recipe: dict[str, Any]) -> Network:
    name, widths, ways, bins = (recipe[field] for field in ("backbone", "widths", "ways", "bins"))
    mlp = {"widths": widths, "activation": "relu", "first_bias_range": 1.0, "spare": 0}
    network = (
        ("convnet", {"filters": widths[0], "blocks": len(widths)})
        if recipe["images"]
        else ("mlp", mlp)
    )
    calls: dict[str, Any] = {
        "gp": ("gaussian_process", {"tanimoto": recipe["fingerprint"] or None}),
        "mixture": ("mixture", {"heads": recipe["heads"], "size": 4}),
        "dropout": ("query_dropout", {"rate": 0.1}),
        "bins": (
            "bins",
            {"count": bins, "weight": 0.2, "label_range": None if ways else [-2.5, 2.5]},
        ),
        "swap": ("feature_swap", {"columns": recipe["swapped"] or None}),
    }
    backbone, *regularizers = (
        calls.get(word, (word, {})) for word in (name, *recipe["regularizers"])
    )
    inner = {
        "steps": recipe["inner_steps"],
        "learning_rate": recipe["inner_rate"],
        "head_learning_rate": recipe["inner_rate"]
        * (bins if "bins" in recipe["regularizers"] else 1),
        "clip": 10.0,
        "learn_rates": name in ("maml", "anil", "t_net"),
    }
    outer = {
        "rate": recipe["outer_rate"],
        "steps": recipe["steps"],
        "final_share": 0.0,
        "clip": 10.0,
        "decay": 0.0,
        "memory": 0.0,
    }
    signature, arrays = read_signature(folder / "state"), read_arrays(folder / "state")
    weights = {
        key: some for key, some in arrays.items() if key.startswith(("params.", "constants."))
    }
    return Network(
        Architecture(network, backbone, regularizers, inner, outer, ways), signature, weights
    )
