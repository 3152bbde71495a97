"""Optuna's samplers and BayBE as policies for a search. They need the `peers` extra."""

import functools
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

from experiments.datasets.searches import Searches
from experiments.searches.policies import RANDOM_STARTS, Policy, random_choice

# Maps a table, the measured rows, the untried ones and a seed to the index of the next row.
Step = Callable[[Searches, pd.DataFrame, pd.DataFrame, int], Any]
# BayBE's transfer gets a sample of the known rows. Even so, its fit can take a minute in each
# trial, so it is stopped after this many iterations.
_SAMPLED_TASKS, _SAMPLED_ROWS, _ITERATIONS = 6, 30, 50


def optuna_step(
    sampler: str, table: Searches, measured: pd.DataFrame, untried: pd.DataFrame, seed: int
) -> Any:
    """Returns the untried row that is nearest to the point which an Optuna sampler proposes."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kinds, rows = optuna.distributions, pd.concat([measured, untried])
    space = {
        name: kinds.FloatDistribution(cells.min(), cells.max())
        if pd.api.types.is_numeric_dtype(cells)
        else kinds.CategoricalDistribution(sorted(set(cells)))
        for name, cells in rows[table.inputs].items()
    }
    # By default, its first ten trials would all be random.
    chosen = getattr(optuna.samplers, sampler)(seed=seed, n_startup_trials=RANDOM_STARTS)
    study = optuna.create_study(direction="maximize", sampler=chosen)
    for row in measured.to_dict("records"):
        point = {name: row[name] for name in space}
        study.add_trial(
            optuna.create_trial(params=point, distributions=space, value=row[table.target])
        )
    x = table.encoded(pd.concat([pd.DataFrame([study.ask(space).params]), rows]))
    return untried.index[np.linalg.norm(x[-len(untried) :] - x[0], axis=1).argmin()]


def baybe_step(
    transfers: bool, table: Searches, measured: pd.DataFrame, untried: pd.DataFrame, seed: int
) -> Any:
    """Returns the untried row that BayBE recommends. With `transfers`, it sees known tasks too."""
    import botorch.fit
    from baybe import parameters, recommenders, searchspace, targets
    from baybe.settings import Settings

    columns, new = list(table.inputs), untried[table.task].iloc[0]
    if transfers:
        measured, columns = pd.concat([_transfer_sample(table), measured]), [*columns, table.task]
    space = [
        parameters.TaskParameter(name, sorted(set(cells)), active_values=[new])
        if name == table.task
        else parameters.NumericalDiscreteParameter(name, sorted(set(cells)))
        if pd.api.types.is_numeric_dtype(cells)
        else parameters.CategoricalParameter(name, sorted(set(cells)))
        for name, cells in pd.concat([measured, untried])[columns].items()
    ]
    limit = {"options": {"maxiter": _ITERATIONS}} if transfers else None
    fit = functools.partial(botorch.fit.fit_gpytorch_mll, optimizer_kwargs=limit)
    with Settings(random_seed=seed), mock.patch("botorch.fit.fit_gpytorch_mll", fit):
        picked = recommenders.BotorchRecommender().recommend(
            1,
            searchspace.SearchSpace.from_dataframe(untried[columns], space),
            targets.NumericalTarget(table.target).to_objective(),
            measured[[*columns, table.target]],
        )
    return picked.index[0]


def policy_from_step(step: Step, starts: int) -> Policy:
    """Returns a policy that takes `starts` random trials, and then lets `step` choose each one."""

    def policy(
        table: Searches, rows: pd.DataFrame, trials: int, random: np.random.Generator
    ) -> list[int]:
        rows, tried = rows.reset_index(drop=True), random_choice(table, rows, starts, random)
        while len(tried) < trials:
            with warnings.catch_warnings(action="ignore"):
                seed = int(random.integers(2**31))
                tried.append(int(step(table, rows.loc[tried], rows.drop(tried), seed)))
        return tried

    return policy


WITH_TRANSFER = "BayBE, transfer"
# Each peer's package, and its policy.
PEERS = {
    "Optuna, TPE": (
        "optuna",
        policy_from_step(functools.partial(optuna_step, "TPESampler"), RANDOM_STARTS),
    ),
    "Optuna, GP": (
        "optuna",
        policy_from_step(functools.partial(optuna_step, "GPSampler"), RANDOM_STARTS),
    ),
    "BayBE": ("baybe", policy_from_step(functools.partial(baybe_step, False), RANDOM_STARTS)),
    WITH_TRANSFER: ("baybe", policy_from_step(functools.partial(baybe_step, True), 0)),
}


def _transfer_sample(table: Searches) -> pd.DataFrame:
    """Returns the fixed sample of the known tasks' rows that BayBE's transfer learns from."""
    tasks = np.random.default_rng(0).permutation(table.known[table.task].unique())[:_SAMPLED_TASKS]
    shuffled = table.known[table.known[table.task].isin(tasks)].sample(frac=1, random_state=0)
    return shuffled.groupby(table.task).head(_SAMPLED_ROWS)
