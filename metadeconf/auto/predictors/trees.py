"""Gradient-boosted trees, from LightGBM."""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from metadeconf.auto.dataset.episodes import Rows
from metadeconf.base.codec import Stored

if TYPE_CHECKING:
    from metadeconf.auto.predictors.training_set import TrainingSet


# Folds already run side by side, and one thread gives the same trees on any machine.
_OPTIONS = {
    "verbosity": -1,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "max_bin": 63,
}
# Early stopping waits this many rounds for a better validation loss. It is a rule of thumb.
_PATIENCE = 20


@dataclasses.dataclass(frozen=True)
class Trees(Stored):
    """Fitted boosted trees, stored as LightGBM's model `text`, which holds no code."""

    text: str

    def __call__(self, x: np.ndarray, raw: bool = True) -> np.ndarray:
        """Maps `[tasks, rows, inputs]` to raw scores, such as logits.

        With `raw=False` the objective's inverse link is applied, which gives probabilities or
        means.
        """
        rows = np.asarray(x).reshape(-1, x.shape[-1])
        return self._booster.predict(rows, raw_score=raw, num_threads=1).reshape(*x.shape[:2], -1)

    def first(self, rounds: int) -> Trees:
        """Returns the trees of the first `rounds` boosting rounds."""
        return Trees(self._booster.model_to_string(rounds))

    @functools.cached_property
    def _booster(self) -> Any:
        import lightgbm  # Slow to import.

        return lightgbm.Booster(model_str=self.text)


def tree_rows(x: np.ndarray, query: Rows, start: Any = None, factors: Any = 1.0) -> Any:
    """Returns a `lightgbm.Dataset` of the unmasked query rows, with equal weight for each episode.

    `x` has their features. Boosting starts from `start`, which has numbers or logits. `factors`
    multiply the rows' weights.
    """
    import lightgbm  # Slow to import.

    mask, shares = query.mask, query.shares
    weights = (factors * shares / shares.sum(1, keepdims=True).clip(1e-300))[mask]
    init_score = None if start is None else start[mask].squeeze()
    return lightgbm.Dataset(
        x[mask], query.y[mask].ravel(), weight=weights / weights.mean(), init_score=init_score
    )


def grow_trees(
    training: TrainingSet, rows: Any, rounds: int, validation: Any = None, **options: Any
) -> tuple[Trees, bool]:
    """Boosts for up to `rounds` rounds, with early stopping if there are `validation` rows.

    It returns the trees, and whether the time ran out first.
    """
    import lightgbm  # Slow to import.

    deadline, ways = time.monotonic() + training.seconds, training.preparation.ways
    cut_short = False

    def stop_in_time(progress: Any) -> None:
        nonlocal cut_short
        training.check_in()
        if cut_short := time.monotonic() > deadline:
            raise lightgbm.EarlyStopException(progress.iteration, progress.evaluation_result_list)

    objective = {"objective": "multiclass", "num_class": ways} if ways else {"objective": "l2"}
    patience = [] if validation is None else [lightgbm.early_stopping(_PATIENCE, verbose=False)]
    booster = lightgbm.train(
        _OPTIONS | objective | options | {"seed": training.seed},
        rows,
        rounds,
        valid_sets=None if validation is None else [validation],
        callbacks=[*patience, stop_in_time],
    )
    return Trees(booster.model_to_string()), cut_short
