import numpy as np
import pytest
from helpers import KEY, adapted_scores, head_of, make_episodes, take, with_head
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

import metadeconf as md


def one_row(y, bins=None):
    rows = md.Rows(np.zeros((1, 1, 1), "f4"), np.array([[y]]), bins=bins and np.array([bins]))
    return md.Episodes(rows, rows)


def test_a_hand_computed_grid_of_two_bins_and_three_classes():
    episodes = one_row(2, bins=[0])
    learner = md.learner(
        md.models.mlp(()),
        md.classification(3),
        regularizers=md.bins(2, weight=0.2),
        inner=md.InnerLoop(0),
    )
    state = with_head(md.init(learner, KEY, episodes), np.zeros((1, 6)), [[1, 2, 3], [3, 6, 0]])
    np.testing.assert_allclose(adapted_scores(learner, state, take(episodes, 0)), [[2, 4, 1.5]])
    expected = -log_softmax([2, 4, 1.5])[2] - 0.2 * log_softmax([2, 3])[0]
    assert md.meta_loss(learner, state, KEY, episodes) == pytest.approx(expected)


REGRESSOR = md.learner(
    md.models.mlp(()),
    md.regression(),
    regularizers=md.bins(4, weight=1.0, label_range=(0, 8)),
    inner=md.InnerLoop(0),
)


def bin_chosen(targets, given_bin=None):
    """Reads the bin off the loss of a head whose bin logits all differ."""
    episodes, logits = one_row(np.float32(targets), given_bin), np.array([-3, -1, 1, 3])
    bias = np.tile(logits[:, None], len(targets))
    state = with_head(md.init(REGRESSOR, KEY, episodes), np.zeros((1, bias.size)), bias)
    bin_loss = md.meta_loss(REGRESSOR, state, KEY, episodes) - np.mean(np.square(targets))
    return np.argmin(np.abs(bin_loss + log_softmax(logits)))


@pytest.mark.parametrize(
    ("targets", "expected"),
    [([-9], 0), ([0], 0), ([1.9], 0), ([2], 1), ([8], 3), ([50], 3), ([0, 9], 2)],
)
def test_regression_bins_are_equal_intervals_with_open_ends(targets, expected):
    assert bin_chosen(targets) == expected


@given(st.integers(-16, 48))
def test_intervals_match_numpy(quarters):
    assert bin_chosen([quarters / 4]) == np.digitize(quarters / 4, [2, 4, 6])


def test_given_bin_labels_win_over_intervals():
    assert bin_chosen([0], given_bin=[2]) == 2


@pytest.mark.parametrize("in_inner_loop", [False, True])
def test_the_inner_loop_has_the_bin_loss_only_on_request(in_inner_loop):
    episodes = make_episodes(tasks=1, bins=3)
    support, query = take(episodes, 0)
    learner = md.learner(
        md.models.mlp(()),
        md.regression(),
        regularizers=md.bins(3, weight=0.5, in_inner_loop=in_inner_loop),
        inner=md.InnerLoop(1, 0.3),
    )
    state = md.init(learner, KEY, episodes)
    theta = np.vstack([head_of(state)[0], head_of(state)[1].T])
    xs, xq = (np.c_[rows.x, np.ones(len(rows.x))] for rows in (support, query))
    # Each of the M rows gets 1/M of the label's gradient.
    slope = np.tile(2 * ((xs @ theta).mean(1, keepdims=True) - support.y) / 3, 3)
    if in_inner_loop:
        slope += 0.5 * (softmax(xs @ theta, axis=1) - np.eye(3)[support.bins])
    grid = xq @ (theta - 0.3 * xs.T @ slope / len(xs))
    expected = np.mean((grid.mean(1, keepdims=True) - query.y) ** 2)
    expected -= 0.5 * log_softmax(grid, axis=1)[range(5), query.bins].mean()
    assert md.meta_loss(learner, state, KEY, episodes) == pytest.approx(expected, rel=1e-5)
