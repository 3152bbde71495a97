"""Which classes, objects or assays serve for training, validation and the test."""

from typing import NamedTuple

import numpy as np

from metadeconf.tools import require


class Splits(NamedTuple):
    """The names of the classes, objects or assays in each split."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @classmethod
    def of(cls, names: np.ndarray, folds: np.ndarray) -> "Splits":
        """Builds the splits from each example's name and its fold's number in `FOLDS`."""
        return cls._make(np.unique(names[folds == fold]) for fold in range(len(cls._fields)))

    def checked(self, kind: str, place: object = "The data", advice: str = "add some") -> "Splits":
        """Refuses an empty split, and a name that is in two."""
        listed, counts = np.unique(np.concatenate([*map(np.unique, self)]), return_counts=True)
        require(
            (counts == 1).all(),
            f"{place} has the {kind} {', '.join(map(str, listed[counts > 1][:1]))} in two splits, "
            "which would flatter the test; keep it in one.",
        )
        for split, names in zip(self._fields, self, strict=True):
            require(len(names), f"{place} has no usable {kind} for the {split} split; {advice}.")
        return self

    def examples(self, names: np.ndarray, kind: str) -> list[np.ndarray]:
        """Returns a mask for each split, which is True where `names` is in that split."""
        return [np.isin(names, members) for members in self.checked(kind)]

    def __str__(self) -> str:
        return f"{' / '.join(str(len(names)) for names in self)} training / validation / test"


# This maps each spelling of a split's name to its place in `Splits`.
FOLDS = {"train": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}
FOLD_PATTERN = f"({'|'.join(FOLDS)})"


def shuffled(names: np.ndarray) -> np.ndarray:
    """Returns the names in one fixed random order."""
    # RandomState's stream is frozen, unlike Generator's, so a split outlives NumPy upgrades.
    return np.random.RandomState(0).permutation(names)
