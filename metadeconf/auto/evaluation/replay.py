"""Replays searches on the test tasks, to show whether `suggest` would have helped."""

from typing import Any

import numpy as np
import scipy

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.ensembles import members_at
from metadeconf.auto.searching.beliefs import SearchGoal, Surrogates
from metadeconf.auto.searching.campaign import Campaign
from metadeconf.auto.searching.kinds import Kinds
from metadeconf.auto.searching.past import LEAST_ROWS
from metadeconf.auto.selection.search import Choice

# The policies that are compared, as the report names them.
SUGGEST, AVERAGE, RANDOM = "suggest", "the best on average first", "random choice"
# At most this many tasks are replayed, each with this many of its rows, for this many trials.
_TASKS, _ROWS, _TRIALS = 10, 300, 10


def replayed(dataset: Dataset, choice: Choice, kinds: Kinds | None) -> dict[str, Any]:
    """Returns the mean simple regret after each trial, by goal and policy.

    The regret is a share of the task's range of labels. The result is empty unless the table is one
    of searches or of molecules. Neither the `choice` nor the `kinds` may have seen a test task.
    """
    tasks, (target, *others) = dataset.tasks, dataset.tasks.targets
    if not (kinds or dataset.compounds) or others or (target.ways or 2) > 2:
        return {}
    labels = tasks.answers.y.reshape(-1).astype(float)
    members = tasks.rows_of_each(tasks.in_split("test"))
    pools = (np.random.default_rng(0).permutation(rows)[:_ROWS] for rows in members)
    usable = [rows for rows in pools if len(rows) >= LEAST_ROWS and np.ptp(labels[rows])][:_TASKS]
    if not usable:
        return {}
    surrogates = Surrogates(members_at(choice.predictor, 0), kinds, choice.guard)
    regrets = {}
    for goal in ("max", "min"):
        campaign = Campaign(
            schema=dataset.schema,
            stored=dataset.stored,
            answers=tasks.answers,
            identities=np.arange(len(labels)),
            surrogates=surrogates,
            objective=SearchGoal(goal, int(bool(target.ways))),
        )
        curves = [_regrets(campaign, rows, campaign.objective.sign * labels) for rows in usable]
        regrets[goal] = dict(
            zip((SUGGEST, AVERAGE, RANDOM), np.mean(curves, 0).tolist(), strict=True)
        )
    return {"tasks": len(usable), "regrets": regrets}


def _regrets(campaign: Campaign, pool: np.ndarray, merits: np.ndarray) -> np.ndarray:
    """Replays one task's search, and returns the regrets `[policies, trials]`.

    `merits` has every row's label, with the sign that makes higher better.
    """
    tried = pool[:0]
    for _ in range(_TRIALS):
        tried = np.r_[tried, campaign.picks(tried, pool[~np.isin(pool, tried)], 1)]
    average = pool[np.argsort(-campaign.gains(pool[:0], pool), kind="stable")[:_TRIALS]]
    found = [np.maximum.accumulate(merits[rows]) for rows in (tried, average)]
    found.append(expected_best(merits[pool], _TRIALS))
    return (merits[pool].max() - np.array(found)) / np.ptp(merits[pool])


def expected_best(values: np.ndarray, trials: int) -> np.ndarray:
    """Returns the mean of the greatest among 1 to `trials` values drawn without replacement."""
    counts, draws = np.arange(len(values) + 1), np.arange(1, trials + 1)[:, None]
    at_most = scipy.special.comb(counts, draws) / scipy.special.comb(len(values), draws)
    return np.diff(at_most) @ np.sort(values)
