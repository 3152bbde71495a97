"""Gradient-boosted trees on the rows of all training tasks together."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from metadeconf.episodes import Episodes

_MOST_ROUNDS, _PATIENCE = 500, 20
_MOST_VALUES = 50_000_000


def grow_trees(
    training: Iterable[Episodes], validation: Iterable[Episodes], ways: int | None, seconds: float
) -> tuple[Any, bool]:
    """Adds trees while they help on validation tasks.

    Returns a LightGBM booster, and whether the time ran out first.
    """
    import lightgbm  # Slow to import.

    deadline = time.monotonic() + seconds
    cut_short = False

    def stop_in_time(progress: Any) -> None:
        nonlocal cut_short
        if cut_short := time.monotonic() > deadline:
            raise lightgbm.EarlyStopException(progress.iteration, progress.evaluation_result_list)

    objective = {"objective": "multiclass", "num_class": ways} if ways else {"objective": "l2"}
    booster = lightgbm.train(
        {**objective, "verbosity": -1, "deterministic": True, "force_col_wise": True},
        lightgbm.Dataset(*_query_rows(training)),
        _MOST_ROUNDS,
        valid_sets=[lightgbm.Dataset(*_query_rows(validation))],
        callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False), stop_in_time],
    )
    return booster, cut_short


def parse_trees(text: str) -> Any:
    import lightgbm  # Slow to import.

    return lightgbm.Booster(model_str=text)


def _query_rows(batches: Iterable[Episodes]) -> tuple[np.ndarray, np.ndarray]:
    inputs, labels = [], []
    for batch in batches:
        x, y, mask = map(np.asarray, batch.query[:3])
        inputs.append(x[mask])
        labels.append(y[mask].ravel())
        if sum(part.size for part in inputs) > _MOST_VALUES:
            break
    return np.concatenate(inputs), np.concatenate(labels)
