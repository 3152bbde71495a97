"""The range of the training rows' inputs. Beyond it a model can only guess."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from metadeconf.auto.dataset.features import untamed
from metadeconf.auto.dataset.schema import Schema
from metadeconf.base.episodes import Episodes


@dataclasses.dataclass(frozen=True)
class Reach:
    """The `lowest` and `highest` values that some `inputs` took, in standard deviations."""

    inputs: Sequence[int] = ()
    lowest: Sequence[float] = ()
    highest: Sequence[float] = ()
    tamed: Sequence[bool] = ()

    @classmethod
    def of(cls, schema: Schema, batches: Iterable[Episodes], left_out: Collection[str]) -> "Reach":
        """Watches the numbers, and each time since a task's origin, but no column in `left_out`."""
        tamed = {schema.places[some.name][0]: True for some in schema.numbers}
        for name in left_out:
            tamed.pop(schema.places[name][0], None)
        tamed |= dict.fromkeys(schema.relative_times, False)
        if not tamed:
            return cls()
        reach = cls(list(tamed), tamed=list(tamed.values()))
        seen = [reach._values(rows.x)[rows.mask] for batch in batches for rows in batch]
        lowest, highest = (end(np.concatenate(seen), axis=0).tolist() for end in (np.min, np.max))
        return dataclasses.replace(reach, lowest=lowest, highest=highest)

    def excess(self, x: np.ndarray) -> np.ndarray:
        """Tells how far each row of `[tasks, rows, ...]` lies outside, in standard deviations."""
        if not self.inputs:
            return np.zeros(x.shape[:2])
        values = self._values(x)
        return np.linalg.norm(values - np.clip(values, self.lowest, self.highest), axis=-1)

    def _values(self, x: np.ndarray) -> np.ndarray:
        values = x[..., list(self.inputs)].astype(float)
        return np.where(self.tamed, untamed(values * self.tamed), values)
