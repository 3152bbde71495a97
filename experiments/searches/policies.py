"""Simple policies for a search. Each returns the places of the rows that it tries, in order."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import spatial, stats

from experiments.datasets.searches import Searches

# Maps a table, one new task's rows, the number of trials and a generator to the places.
Policy = Callable[[Searches, pd.DataFrame, int, np.random.Generator], list[int]]
# This many trials come before a model takes over: random ones from cold, or the portfolio's for a
# warm start. Both counts are rules of thumb.
RANDOM_STARTS, _WARM_STARTS = 2, 3
# In each trial, the Gaussian process takes the pair of length scale and noise variance with the
# highest marginal likelihood. The grid is a rule of thumb for inputs from 0 to 1.
_LENGTHS, _NOISES = (0.25, 0.5, 1.0, 2.0, 4.0), (1e-3, 0.1)


def random_choice(
    table: Searches, rows: pd.DataFrame, trials: int, random: np.random.Generator
) -> list[int]:
    """Tries the candidates in a random order."""
    return random.permutation(len(rows))[:trials].tolist()


def best_on_average(
    table: Searches, rows: pd.DataFrame, trials: int, random: np.random.Generator
) -> list[int]:
    """Tries the candidates by their mean rank in the known tasks."""
    ranks = stats.rankdata(_known_labels(table, rows), axis=1).mean(0)
    return np.argsort(-ranks, kind="stable")[:trials].tolist()


def portfolio(
    table: Searches, rows: pd.DataFrame, trials: int, random: np.random.Generator
) -> list[int]:
    """Greedily tries the candidate that most raises the known tasks' best label so far.

    Ties go to the candidate with the highest mean label.
    """
    labels = _known_labels(table, rows)
    tried: list[int] = []
    while len(tried) < trials:
        best = labels[:, tried].max(1, initial=0, keepdims=True)
        ranked = np.lexsort((-labels.mean(0), -np.maximum(labels, best).mean(0)))
        tried.append(int(ranked[~np.isin(ranked, tried)][0]))
    return tried


def process_after(start: Policy, starts: int) -> Policy:
    """Returns a policy that follows `start` for `starts` trials, and then expected improvement.

    The model is a Gaussian process with a Matérn 5/2 kernel.
    """

    def policy(
        table: Searches, rows: pd.DataFrame, trials: int, random: np.random.Generator
    ) -> list[int]:
        x, tried = table.encoded(rows), start(table, rows, starts, random)
        distances = np.sqrt(5) * spatial.distance.cdist(x, x)
        scaled = (distances / length for length in _LENGTHS)
        kernels = [(1 + r + r**2 / 3) * np.exp(-r) for r in scaled]
        while len(tried) < trials:
            gains = _expected_improvement(kernels, tried, rows[table.target].to_numpy()[tried])
            gains[tried] = -np.inf
            tried.append(int(np.lexsort((random.random(len(x)), gains))[-1]))
        return tried

    return policy


COLD = "process, from cold"
TRANSFERRING: dict[str, Policy] = {
    "best on average": best_on_average,
    "portfolio": portfolio,
    "process, warm start": process_after(portfolio, _WARM_STARTS),
}
POLICIES = {"random": random_choice, COLD: process_after(random_choice, RANDOM_STARTS)}
POLICIES |= TRANSFERRING


def _known_labels(table: Searches, rows: pd.DataFrame) -> np.ndarray:
    """Returns the known tasks' labels as `[known tasks, candidates]`, each task scaled from 0 to 1.

    A candidate that a known task lacks gets the label of its nearest row.
    """
    x, scaled = table.encoded(pd.concat([table.known, rows])), []
    for places in table.known.groupby(table.task).indices.values():
        labels = table.known[table.target].to_numpy()[places]
        nearest = spatial.distance.cdist(x[len(table.known) :], x[places]).argmin(1)
        scaled.append((labels[nearest] - labels.min()) / (np.ptp(labels) or 1))
    return np.array(scaled)


def _expected_improvement(kernels: list[np.ndarray], tried: list[int], y: np.ndarray) -> np.ndarray:
    """Returns each candidate's expected improvement, under the likeliest kernel and noise."""
    y = (y - y.mean()) / (y.std() or 1)

    def solved(kernel: np.ndarray, noise: float) -> tuple[float, np.ndarray, np.ndarray]:
        covariance = kernel[np.ix_(tried, tried)] + noise * np.eye(len(y))
        inverse = np.linalg.inv(covariance)
        return y @ inverse @ y + np.linalg.slogdet(covariance)[1], kernel[tried], inverse

    fits = (solved(kernel, noise) for kernel in kernels for noise in _NOISES)
    _, cross_covariance, inverse = min(fits, key=lambda fit: fit[0])
    deviations = np.sqrt((1 - (cross_covariance * (inverse @ cross_covariance)).sum(0)).clip(1e-9))
    scores = (y @ inverse @ cross_covariance - y.max()) / deviations
    return deviations * (scores * stats.norm.cdf(scores) + stats.norm.pdf(scores))
