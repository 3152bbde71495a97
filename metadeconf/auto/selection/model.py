"""A fitted model: from a table's rows to predictions, and its folder on disk."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from metadeconf.auto.dataset.batches import in_batches
from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.predictors.base import Prediction, Predictor
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.predictors.networks import Network
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.auto.predictors.references import Reference
from metadeconf.episodes import Episodes
from metadeconf.errors import InputError
from metadeconf.files import read_manifest, replacing, write_json

FORMAT_VERSION = 1
_MANIFEST = "model.json"


@dataclasses.dataclass(frozen=True)
class Model:
    """
    Attributes:
        task_column: None if tasks bring their own classes.
        widening: Multiplies each side of an interval, so that it covers what it claims to.
    """

    method: Method
    schema: Schema
    target: Target
    task_column: str | None
    shots: int
    preparation: Preparation
    predictor: Predictor
    widening: float = 1.0

    def predict(self, stored: np.ndarray, episodes: Episodes) -> Prediction:
        """For episodes of row numbers. Numbers are on the scale of `Target.scaled`."""
        parts = []
        for batch, real in in_batches(self.schema, stored, episodes):
            predicted = self.predictor(self.preparation.apply(batch))
            parts.append(
                [
                    self.preparation.restore(part, batch)[:real]
                    for part in predicted
                    if part is not None
                ]
            )
        values, *bounds = map(np.concatenate, zip(*parts, strict=True))
        if not bounds:
            return Prediction(values)
        # A mixture's mean can lie outside its central interval, which is then stretched to it.
        sides = np.clip(bounds[0] - values, [-np.inf, 0], [0, np.inf])
        return Prediction(values, values + self.widening * sides)

    def save(self, folder: Path) -> None:
        with replacing(folder) as draft:
            manifest = {
                "format_version": FORMAT_VERSION,
                "method": str(self.method),
                "schema": dataclasses.asdict(self.schema),
                "target": dataclasses.asdict(self.target),
                "task_column": self.task_column,
                "shots": self.shots,
                "preparation": dataclasses.asdict(self.preparation),
                "widening": self.widening,
                "predictor": self.predictor.save(draft),
            }
            write_json(draft / _MANIFEST, manifest)

    @classmethod
    def load(cls, folder: Path) -> "Model":
        names = [field.name for field in dataclasses.fields(cls)]
        values = read_manifest(folder / _MANIFEST, FORMAT_VERSION, *names)
        stored = dict(zip(names, values, strict=True))
        try:
            method = Method.named(stored["method"])
            kind = Reference if method.is_reference else Network
            built: dict[str, Any] = {
                "method": method,
                "schema": Schema.from_dict(stored["schema"]),
                "target": Target(**stored["target"]),
                "preparation": Preparation(**stored["preparation"]),
                "predictor": kind.load(folder, stored["predictor"]),
            }
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / _MANIFEST} is damaged; restore it from a copy.") from error
        return cls(**stored | built)
