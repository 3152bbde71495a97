"""Reads a model in format 1, which stored one method and left many of its settings implicit."""

from pathlib import Path
from typing import Any

import numpy as np

from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.migrations import format_2
from metadeconf.auto.predictors.archives import MANIFEST
from metadeconf.base.errors import DamageError
from metadeconf.base.files import read_manifest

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
    """Rewrites the stored model in memory as a blend of one in format 2, and migrates that."""
    stored = dict(zip(_FIELDS, read_manifest(folder / MANIFEST, 1, *_FIELDS), strict=True))
    try:
        schema, given = stored["schema"] | {"times": []}, stored["predictor"]
        given.pop("cut_short", None)
        predictor = {"kind": "reference", "parts": given}
        if "backbone" in given:
            predictor = {"kind": "network", "parts": _network(folder, given)}
        preparation = _preparation(
            stored["preparation"], format_2.schema_of(schema), Target(**stored["target"])
        )
        members = [{"preparation": preparation, "predictor": predictor}]
        blend = {
            "ensembles": [{"members": members, "calibration": None}],
            "weights": [[1.0]],
            "interval_source": 0 if given.get("backbone") in ("gp", "mixture") else None,
            "widening": [stored["widening"]],
        }
        reach: dict[str, Any] = {"inputs": [], "lowest": [], "highest": [], "tamed": []}
        parts = {"schema": schema, "targets": [stored["target"]], "blend": blend, "reach": reach}
        return format_2.migrated(stored | parts | {"undated": None})
    except (KeyError, TypeError) as error:
        raise DamageError(f"{folder / MANIFEST} is damaged.") from error


def _preparation(stored: dict[str, Any], schema: Schema, target: Target) -> dict[str, Any]:
    """Returns the fields of an `EarlierPreparation`, from the preparation that format 1 stored."""
    columns: tuple[Any, Any, Any] = (None, None, None)
    if not schema.image_size:
        kept, factors = np.arange(schema.row_shape[0]), np.ones(schema.row_shape, np.float32)
        factors[stored["inputs"]] = np.reciprocal(stored["input_spreads"])
        factors[stored["dropped"]] = 0
        columns = kept, factors, np.isin(kept, stored["inputs"]).astype(np.float32)
    spread = stored["label_spread"]
    labels = np.array([spread or 1], np.float32), np.array(spread is not None, np.float32)
    names = ("kept", "factors", "centred", "label_spreads", "labels_centred")
    fixed = {"ratings": None, "ways": target.ways, "targets": [0], "spare": 0}
    return dict(zip(names, (*columns, *labels), strict=True)) | fixed


def _network(folder: Path, recipe: dict[str, Any]) -> dict[str, Any]:
    """Reads a network's weights, and spells out the architecture that format 1 left implicit."""
    from metadeconf.training.storage import read_arrays, read_signature  # Slow to import.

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
        key: array for key, array in arrays.items() if key.startswith(("params.", "constants."))
    }
    parts = {"network": network, "backbone": backbone, "regularizers": regularizers}
    return {
        "architecture": parts | {"inner": inner, "outer": outer, "ways": ways},
        "signature": list((signature.as_plain() or {}).values()),
        "weights": weights,
    }
