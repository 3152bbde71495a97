"""Migrates a model that was stored in format 2. The constants that it read become its settings."""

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
    schema, targets = schema_of(stored["schema"]), _with_notation(Target, stored["targets"])
    blend, undated = (stored[name] and _blend(stored[name]) for name in ("blend", "undated"))
    reach = blends.Reach(**stored["reach"])
    times = list(zip(schema.absolute_times, schema.times, strict=True))
    periods = [[place, own.earliest, own.latest, own.latest_start] for place, own in times]
    scales = [[target.center, target.spread] for target in targets]
    predictor = blends.EarlierModel(
        blend, undated, reach, periods, None if targets[0].ways else scales
    )
    columns = {"task": stored["task_column"]} if stored["task_column"] else {}
    intervals = blend.interval_source is not None
    return FittedModel(schema, targets, columns, stored["shots"], predictor, intervals)


def schema_of(stored: Plain) -> Schema:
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
    return [
        kind(
            **column
            | settings
            | {"notation": reading.EarlierNotation(**column.get("notation", {}))}
        )
        for column in columns
    ]


def _blend(stored: Plain) -> blends.EarlierBlend:
    ensembles = [
        blends.EarlierEnsemble(
            list(map(_member, own["members"])), *_calibration(own["calibration"])
        )
        for own in stored["ensembles"]
    ]
    return blends.EarlierBlend(**stored | {"ensembles": ensembles})  # type: ignore[arg-type]


def _calibration(stored: Plain | None) -> tuple[Any, Any]:
    if stored is None:
        return None, None
    logit = blends.OrderedLogit(*(stored[name] for name in ("ranks", "cuts", "steepness")))
    fields = (stored[name] for name in ("base_rates", "fills_classes", "slopes", "intercepts"))
    return logit if logit.ranks else None, ClassCalibration(*fields, doubt=1e-3)  # type: ignore[misc]


def _member(stored: Plain) -> members.EarlierMember:
    preparation = members.EarlierPreparation(**stored["preparation"])
    return members.EarlierMember(preparation, _predictor(stored["predictor"]))


def _predictor(stored: Plain) -> Any:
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
    # That last part had no parameter then, and never acts in a prediction.
    parts = [own for own in stored["architecture"]["regularizers"] if own[0] != "input_noise"]
    architecture = Architecture(**stored["architecture"] | {"regularizers": parts})
    return Network(architecture, stored["signature"], stored["weights"])


# A pickle of format 2 names these modules. It has imported this one by then, through `Results`.
_PICKLED = types.SimpleNamespace(FittedModel=types.SimpleNamespace(from_dict=migrated))
sys.modules["metadeconf.auto.selection.fitted_model"] = _PICKLED  # type: ignore[assignment]
sys.modules["metadeconf.auto.selection.origin"] = origin
