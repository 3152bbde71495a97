"""Builds a `FittedModel` from the plain values and arrays of format 2.

That format relied on constants in the code, which are filled in here as settings.
"""

import sys
import types
from typing import Any

from metadeconf.auto.dataset.compounds import ResultSettings
from metadeconf.auto.dataset.features import CategoryColumn, NumberColumn
from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.dataset.times import TimeColumn
from metadeconf.auto.model import origin
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.migrations import blends, members, reading
from metadeconf.auto.predictors.architecture import Architecture
from metadeconf.auto.predictors.boosting import SupportSummary
from metadeconf.auto.predictors.calibration import ClassCalibration
from metadeconf.auto.predictors.evidence import FIRST_SETTINGS
from metadeconf.auto.predictors.kernels import SupportKernel
from metadeconf.auto.predictors.mixed_model import MixedModel
from metadeconf.auto.predictors.networks import Network
from metadeconf.auto.predictors.profiles import Profiled
from metadeconf.auto.predictors.prototypes import Prototypes
from metadeconf.auto.predictors.references import Reference, Separate
from metadeconf.auto.predictors.trees import Trees

Plain = dict[str, Any]


def migrated(stored: Plain) -> FittedModel:
    """Returns the model that `stored` describes, which predicts as it did in format 2."""
    schema, targets = schema_of(stored["schema"]), _with_notation(Target, stored["targets"])
    blend, undated = (stored[name] and _blend(stored[name]) for name in ("blend", "undated"))
    reach = blends.Reach(**stored["reach"])
    times = list(zip(schema.absolute_times, schema.times, strict=True))
    periods = [[place, time.earliest, time.latest, time.latest_start] for place, time in times]
    scales = [[target.center, target.spread] for target in targets]
    predictor = blends.EarlierModel(
        blend, undated, reach, periods, None if targets[0].ways else scales
    )
    columns = {"task": stored["task_column"]} if stored["task_column"] else {}
    intervals = blend.interval_source is not None
    return FittedModel(schema, targets, columns, stored["shots"], predictor, intervals)


def schema_of(stored: Plain) -> Schema:
    """Builds a stored schema, which parses tables by the rules of format 2."""
    columns = {
        "times": _with_notation(TimeColumn, stored["times"]),
        "numbers": _with_notation(NumberColumn, stored["numbers"], linear_reach=5.0),
        "categories": [CategoryColumn(**column) for column in stored["categories"]],
        "encoded": [
            reading.EarlierEncodedColumn(**column, length=4) for column in stored.get("encoded", ())
        ],
        "habits": [*stored.get("habits", ()), *reading.HABITS],
        "result_settings": ResultSettings(wildest=2.5, tested=1e-6, ridge=0.3, most_fitted=300),
    }
    return Schema(**stored | columns)  # type: ignore[arg-type]


def _with_notation(kind: type, columns: list[Plain], **settings: Any) -> list[Any]:
    """Builds stored columns as instances of `kind`, each with an `EarlierNotation`."""
    return [
        kind(
            **column
            | settings
            | {"notation": reading.EarlierNotation(**column.get("notation", {}))}
        )
        for column in columns
    ]


def _blend(stored: Plain) -> blends.EarlierBlend:
    """Builds a stored blend, with its ensembles and their calibrations."""
    ensembles = [
        blends.EarlierEnsemble(
            list(map(_member, ensemble["members"])), *_calibration(ensemble["calibration"])
        )
        for ensemble in stored["ensembles"]
    ]
    return blends.EarlierBlend(**stored | {"ensembles": ensembles})  # type: ignore[arg-type]


def _calibration(stored: Plain | None) -> tuple[Any, Any]:
    """Builds an ensemble's ordered logit and its class calibration. Either may be None."""
    if stored is None:
        return None, None
    logit = blends.OrderedLogit(*(stored[name] for name in ("ranks", "cuts", "steepness")))
    fields = (stored[name] for name in ("base_rates", "fills_classes", "slopes", "intercepts"))
    return logit if logit.ranks else None, ClassCalibration(*fields, doubt=1e-3)  # type: ignore[misc]


def _member(stored: Plain) -> members.EarlierMember:
    """Builds one member of an ensemble: its preparation and its predictor."""
    preparation = members.EarlierPreparation(**stored["preparation"])
    return members.EarlierMember(preparation, _predictor(stored["predictor"]))


def _predictor(stored: Plain) -> Any:
    """Builds a member's predictor, whose class depends on the stored "kind"."""
    parts = stored["parts"]
    match stored["kind"]:
        case "network":
            return _network(parts)
        case "boosted":
            return members.EarlierBoosted(
                _network(parts["prior"]), list(map(Trees, parts["trees"]))
            )
        case "stacked":
            summary = SupportSummary(parts["ordered"], most_centred=100, tie=1e-3)
            prior, trees = _network(parts["prior"]), Trees(parts["trees"])
            return members.EarlierStacked(prior, trees, parts["shots"], summary)
        case "reference":
            kernel = SupportKernel(
                parts["weights"], parts["bits"], parts["distance"], (0.03, 0.2, 1.5)
            )
            trees = parts["trees"] and Trees(parts["trees"])
            return Reference(parts["prior"], parts["classes"], kernel, trees)
        case "mixed model":
            return MixedModel(**parts)
        case "separate":
            return Separate(list(map(_predictor, parts["predictors"])))
        case "prototypes":
            return Prototypes(**parts, sharpness=10.0)
    return Profiled(Trees(parts["trees"]), parts["ways"], FIRST_SETTINGS)


def _network(stored: Plain) -> Network:
    """Builds a stored network, from its architecture and its weights."""
    # Input noise has no stored parameter in this format, and never acts in a prediction.
    parts = [part for part in stored["architecture"]["regularizers"] if part[0] != "input_noise"]
    architecture = Architecture(**stored["architecture"] | {"regularizers": parts})
    return Network(architecture, stored["signature"], stored["weights"])


# A pickle of format 2 names these two modules. The aliases exist in time, since unpickling
# `Results` imports this module first.
_PICKLED = types.SimpleNamespace(FittedModel=types.SimpleNamespace(from_dict=migrated))
sys.modules["metadeconf.auto.selection.fitted_model"] = _PICKLED  # type: ignore[assignment]
sys.modules["metadeconf.auto.selection.origin"] = origin
