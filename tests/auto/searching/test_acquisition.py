"""What a candidate is worth, against sampling and against plain loops."""

import itertools

import numpy as np
import pytest

from metadeconf.auto.evaluation.replay import expected_best
from metadeconf.auto.searching.acquisition import Hits, Improvement, Information
from metadeconf.auto.searching.campaign import _shortlist


def covariance_on_a_line(places, noise=0.0):
    return np.exp(-np.square(places[:, None] - places) / 2) + noise * np.eye(len(places))


def noiseless(covariance):
    return lambda: (covariance, np.zeros(len(covariance)))


@pytest.mark.parametrize("seed", range(3))
def test_each_pick_of_a_batch_is_about_the_best_by_sampling(seed):
    random = np.random.default_rng(seed)
    covariance = covariance_on_a_line(np.linspace(0, 6, 25), 0.01)
    gaps = random.multivariate_normal(np.zeros(25), covariance, 2) / 2 - 0.5
    weights, deviations = np.array([0.7, 0.3]), np.sqrt(np.tile(covariance.diagonal(), (2, 1)))
    belief = Improvement(weights, gaps, deviations, noiseless(covariance))
    draws = random.multivariate_normal(np.zeros(25), covariance, 100_000)
    draws = (draws + gaps[random.choice(2, len(draws), p=weights)]).clip(0)
    np.testing.assert_allclose(belief.gains(), draws.mean(0), atol=0.01)
    picks = belief.batch(4, np.arange(25))
    for count, pick in enumerate(picks):
        gains = (draws - draws[:, picks[:count]].max(1, initial=0, keepdims=True)).clip(0).mean(0)
        assert gains[pick] > 0.85 * gains.max()


@pytest.mark.parametrize("seed", range(3))
def test_learning_picks_the_row_that_takes_most_variance_from_the_others(seed):
    random = np.random.default_rng(seed)
    covariance, noise = covariance_on_a_line(random.uniform(0, 8, 15)), random.uniform(0.05, 1, 15)

    def variances(picks):
        of_picks = covariance[np.ix_(picks, picks)] + np.diag(noise[picks])
        return np.diag(
            covariance - covariance[:, picks] @ np.linalg.solve(of_picks, covariance[picks])
        )

    expected = []
    for _ in range(4):
        removed = {
            row: np.delete(
                variances(expected) - variances([*expected, row]), [*expected, row]
            ).sum()
            for row in set(range(15)) - set(expected)
        }
        expected.append(max(removed, key=removed.get))
    assert Information(covariance, noise).batch(4, np.arange(15)) == expected


def test_a_batch_of_chances_passes_over_a_twin_but_not_over_a_far_better_neighbour():
    covariance = covariance_on_a_line(np.array([0, 0.01, 9]))
    assert Hits(np.array([0.6, 0.59, 0.55]), noiseless(covariance)).batch(2, np.arange(3)) == [0, 2]
    assert Hits(np.array([0.6, 0.59, 0.2]), noiseless(covariance)).batch(2, np.arange(3)) == [0, 1]


def test_a_copy_of_an_earlier_pick_is_the_last_resort():
    belief = Hits(np.array([0.9, 0.9, 0.1]), noiseless(np.eye(3)))
    assert belief.batch(5, np.array([7, 7, 8])) == [0, 2, 1]


@pytest.mark.parametrize("pool", [401, 450, 100_000])
def test_a_shortlist_has_no_row_twice_and_reaches_through_the_pool(pool):
    places = _shortlist(-np.arange(pool), 400)
    assert len(set(places)) == 400
    assert places[:200].tolist() == list(range(200))
    assert places.max() >= pool - 2


def test_the_regret_of_random_choice_is_that_of_all_draws():
    values = np.array([3.0, 1, 4, 1, 5, 9])
    expected = [np.mean(list(map(max, itertools.combinations(values, n)))) for n in (1, 2, 3)]
    np.testing.assert_allclose(expected_best(values, 3), expected)
