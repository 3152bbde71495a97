"""The model of past searches, against plain Gaussian algebra and planted tables."""

import numpy as np
import pytest
from scipy import cluster, special, stats

from metadeconf.auto.searching import surfaces
from metadeconf.auto.searching.learning import PastTask, _k_means, learned_kinds
from metadeconf.auto.searching.similarity import Similarity
from metadeconf.auto.searching.surfaces import Hypothesis, Scale, SurfacePosterior

LINE = np.linspace(-2, 2, 30)[:, None]


def bump(x, centre):
    return np.exp(-np.square(x[:, 0] - centre))


def cholesky_form(covariance):
    """SciPy refuses a plain matrix that is as nearly singular as those of tiny ranges."""
    return stats.Covariance.from_cholesky(np.linalg.cholesky(covariance))


def first_pick(kinds, x):
    return SurfacePosterior(kinds.hypotheses(x), x, np.zeros(0)).improvement(1).gains().argmax()


@pytest.mark.parametrize("seed", range(3))
def test_the_posterior_is_that_of_a_normal_for_each_surface_and_range(seed, monkeypatch):
    monkeypatch.setattr(surfaces, "_LEAST_WEIGHT", 0)
    random, similarity = np.random.default_rng(seed), Similarity(np.array([1.0, 0.5]), 0.1)
    x, y = random.normal(size=(9, 2)), random.normal(3, 2, 4)
    means, factors = random.normal(0, 0.3, (2, 9)), random.normal(0, 0.1, (9, 3))
    scale = Scale(np.array([2.0, 4.0]), 1.5, np.array([1.0, 1.5]), 0.5)
    hypothesis = Hypothesis(np.array([0.4, 0.6]), means, factors, 0.05, similarity, scale, 0.02)
    shape = factors @ factors.T + 0.05 * (similarity(x, x) + 0.1 * np.eye(9)) + 0.02
    log_ranges, log_prior = surfaces._range_grid(scale, y)
    logs, gaps, deviations = [], [], []
    for kind, at in np.ndindex(log_prior.shape):
        span = np.exp(log_ranges[at])
        mean, covariance = scale.level[kind] + span * means[kind], span**2 * shape + 1.5**2
        density = stats.multivariate_normal(mean[:4], covariance[:4, :4]).logpdf(y)
        logs.append(np.log(hypothesis.shares[kind]) + log_prior[kind, at] + density)
        gain = np.linalg.solve(covariance[:4, :4], covariance[:4, 4:]).T
        gaps.append((y.min() - mean[4:] - gain @ (y - mean[:4])) / span)
        deviations.append(np.sqrt(np.diag(covariance[4:, 4:] - gain @ covariance[:4, 4:])) / span)

    posterior = SurfacePosterior([hypothesis], x, y)
    belief = posterior.improvement(-1)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(logs))
    np.testing.assert_allclose(belief.weights, special.softmax(logs), atol=1e-9)
    np.testing.assert_allclose(belief.gaps, gaps, atol=1e-8)
    np.testing.assert_allclose(belief.deviations, deviations, atol=1e-8)


@pytest.mark.parametrize("deviation", [0.15, 0.3, 1.0])
@pytest.mark.parametrize("gap", [1e-4, 0.02, 0.4, 5, 1000])
def test_the_grid_of_ranges_gives_the_whole_integral(gap, deviation):
    """The second label may nearly tie with the first, or lie far beyond the known ranges."""
    x, y, scale = LINE[[8, 20, 14]], np.array([3, 3 + gap]), Scale(5.0, 3.0, np.log(10), deviation)
    hypothesis = surfaces.single_task_hypotheses(2, Similarity(np.ones(1), 0.01), scale, 3)[0]
    shape = hypothesis.covariance(x, slice(2), slice(2)) + hypothesis.noise * np.eye(2) + 1
    log_ranges, step = np.linspace(np.log(gap) - 2, 14, 600, retstep=True)
    logs = stats.t(4, np.log(10), deviation).logpdf(log_ranges) + [
        stats.multivariate_normal([5, 5], cholesky_form(np.exp(2 * at) * shape + 9)).logpdf(y)
        for at in log_ranges
    ]
    posterior = SurfacePosterior([hypothesis], x, y)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(logs) + np.log(step), abs=0.15)


def test_labels_that_are_tied_or_nearly_so_lead_to_the_same_pick():
    past = [PastTask(LINE, 10 * bump(LINE, centre)) for centre in np.linspace(-0.1, 0.1, 9)]
    x = np.r_[LINE[[9, 20]], LINE]
    hypotheses = learned_kinds(past).hypotheses(x)
    for gap in (0, 1e-15, 1e-3, 0.02, 0.1):
        posterior = SurfacePosterior(hypotheses, x, np.array([5.6, 5.6 + gap]))
        assert LINE[posterior.improvement(1).gains().argmax(), 0] == pytest.approx(0, abs=0.1)
        assert posterior.range == pytest.approx(10, rel=0.3)


def test_six_tasks_with_candidates_of_their_own_place_the_peak_and_ignore_an_idle_input():
    random = np.random.default_rng(0)
    inputs = random.uniform(-2, 2, (7, 40, 2))
    past = [PastTask(x, 10**at * bump(x, 1) + at) for at, x in enumerate(inputs[:6])]
    kinds = learned_kinds(past)
    assert kinds.similarity.scales[1] < 0.1 * kinds.similarity.scales[0]
    assert inputs[6, first_pick(kinds, inputs[6]), 0] == pytest.approx(1, abs=0.15)
    # No stored anchor is a row of a task.
    assert np.abs(kinds.anchors[:, None] - inputs.reshape(-1, 2)).sum(-1).min() > 1e-6


def test_a_very_smooth_surface_keeps_its_shape_and_range():
    inputs = np.random.default_rng(0).uniform(-2, 2, (8, 30, 3))
    bowls = np.square(inputs - 0.5).sum(-1)
    kinds = learned_kinds(list(map(PastTask, inputs[:7], bowls[:7])))
    (usual,) = kinds.hypotheses(inputs[7])[1].means
    assert np.corrcoef(usual, bowls[7])[0, 1] > 0.97
    assert np.ptp(usual) > 0.7


@pytest.mark.parametrize("seed", range(3))
def test_anchors_that_nearly_coincide_do_no_harm(seed):
    x = np.random.default_rng(seed).uniform(-2, 2, (300, 1))
    kinds = learned_kinds([PastTask(x, bump(x, centre)) for centre in (0.9, 1, 1.1)])
    assert x[first_pick(kinds, x), 0] == pytest.approx(1, abs=0.1)


@pytest.mark.filterwarnings("error")
def test_k_means_is_that_of_scipy_without_its_warning_of_an_empty_cluster():
    rows = np.random.default_rng(0).normal(size=(200, 3))
    rows[:2] = 50  # Two centres start together, so one of them never gets a row.
    with pytest.warns(UserWarning, match="empty"):
        expected = cluster.vq.kmeans2(rows, rows[:12], 5, minit="matrix")
    for ours, scipys in zip(_k_means(rows, 12), expected, strict=True):
        np.testing.assert_allclose(ours, scipys, rtol=1e-12)


def test_each_kind_is_the_mean_of_at_least_three_similar_tasks():
    past = [PastTask(LINE, bump(LINE, centre)) for centre in (-1, 1, -1.1, 1.1, -0.9, 0.9, 1)]
    kinds = learned_kinds(past)
    assert sorted(kinds.shares * 7) == pytest.approx([3, 4])
    peaks = LINE[kinds.hypotheses(LINE)[0].means.argmax(1), 0]
    assert sorted(peaks) == pytest.approx([-1, 1], abs=0.1)


def test_a_column_that_describes_the_task_decides_the_first_pick():
    def rows(centre):
        return np.c_[LINE, np.full(len(LINE), centre)]

    centres = np.linspace(-1.5, 1.5, 18)
    kinds = learned_kinds(
        [PastTask(rows(peak), bump(LINE, peak)) for peak in centres], informative=[1]
    )
    for centre in (-1.2, 1.2):
        assert LINE[first_pick(kinds, rows(centre)), 0] == pytest.approx(centre, abs=0.4)


def test_noise_and_tasks_without_choices_are_no_searches():
    random = np.random.default_rng(0)
    noise = [PastTask(random.normal(size=(40, 3)), random.normal(size=40)) for _ in range(9)]
    assert learned_kinds(noise) is None
    assert learned_kinds([PastTask(np.ones((40, 3)), task.y) for task in noise]) is None
    assert learned_kinds([PastTask(task.x, np.ones(40)) for task in noise]) is None
