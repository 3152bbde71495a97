"""Folds, blending, calibration and the mixed model, each against a plain route."""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import metadeconf as md
from metadeconf.audit.estimate import Estimate
from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.dataset.relevance import related_columns, task_signatures
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.dataset.splitting import deal_folds, split_tasks
from metadeconf.auto.evaluation.final_scores import area_under_curve
from metadeconf.auto.evaluation.rivalry import Rivalry
from metadeconf.auto.predictors.archives import read_archive, write_archive
from metadeconf.auto.predictors.base import distribution_around
from metadeconf.auto.predictors.calibration import ClassCalibration, RatingClasses, adjusted
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.predictors.mixed_model import MixedModel, maximum_likelihood
from metadeconf.auto.selection.blending import Blending, blends_clearly_better
from metadeconf.auto.selection.calibrating import class_calibration, latent_settings
from metadeconf.auto.selection.scoring import objective
from metadeconf.auto.selection.search import Choice
from metadeconf.auto.selection.workers import Workers
from metadeconf.gp.distributions import Categorical
from metadeconf.gp.likelihoods import Count, Normal, Rating
from metadeconf.gp.likelihoods.several import Several

SEEDS = st.integers(0, 999)


def trial_of(y, support_y=None):
    def rows(labels):
        return Rows(None, labels, np.ones(labels.shape[:2], bool))

    episodes = Episodes(rows(y if support_y is None else support_y), rows(y))
    return ScoringSet(episodes, len(y), np.indices(y.shape[:2])[0])


@given(st.lists(st.integers(0, 14), min_size=10, max_size=60), SEEDS)
def test_folds_keep_groups_whole_and_hold_every_task_but_the_test_tasks(groups, seed):
    units = np.unique([*groups, *range(15, 45)], return_inverse=True)[1]
    places = split_tasks(units, 2, seed)
    folds = deal_folds(units, places, 1, seed)
    assert pd.Series(folds).groupby(units).nunique().max() == 1
    assert ((folds == -1) == (places == 2)).all()
    assert ((folds == 0) == (places == 1)).all()
    assert set(folds) == {-1, 0, 1, 2, 3}


@given(SEEDS, st.booleans())
def test_the_weights_are_no_worse_than_any_on_a_grid(seed, classes):
    random = np.random.default_rng(seed)
    y = random.integers(2, size=(1, 30)) if classes else random.normal(size=(1, 30, 1))
    distributions = [
        Categorical(random.dirichlet([1, 1], y.shape))
        if classes
        else distribution_around(y + random.normal(size=y.shape), 1.0)
        for _ in range(3)
    ]
    scoring_set = trial_of(y)
    weights = Blending.of(distributions, scoring_set)._best(np.arange(3), np.ones(30))

    def loss(shares):
        mixed = distributions[0].mixture(distributions, np.reshape(shares, (3, 1, 1)))
        return objective(mixed, scoring_set.labels, np.full(30, 1 / 30))

    grid = np.array([(a, b, 10 - a - b) for a in range(11) for b in range(11 - a)]) / 10
    assert weights.sum() == pytest.approx(1)
    assert loss(weights) <= min(map(loss, grid)) + 1e-4


def test_the_blend_favours_the_precise_method_and_leaves_out_a_bad_one():
    random = np.random.default_rng(0)
    y = random.normal(size=(200, 30, 1))
    distributions = [
        distribution_around(y + random.normal(0, noise, y.shape), noise**2.0)
        for noise in (1, 2, 20)
    ]
    weights = Blending.of(distributions, trial_of(y)).weights()
    np.testing.assert_allclose(weights, [0.85, 0.15, 0], atol=0.05)
    assert not weights[2]


@pytest.mark.parametrize(("noise", "helps"), [(1, True), (6, False)])
def test_a_further_method_counts_only_if_it_clearly_improves_the_blend(noise, helps):
    random = np.random.default_rng(0)
    y = random.normal(size=(40, 10, 1))
    distributions = [
        distribution_around(y + random.normal(0, deviation, y.shape), deviation**2.0)
        for deviation in (1, noise)
    ]
    assert blends_clearly_better(trial_of(y), distributions, distributions[:1]) == helps


def test_calibration_undoes_overconfidence():
    random = np.random.default_rng(0)
    logits = random.normal(size=(300, 40, 3)) + np.array([1, 0, -1])
    y = (logits + random.gumbel(size=logits.shape)).argmax(-1)
    scoring_set, claimed = trial_of(y), Categorical(special.softmax(2 * logits + [0, 1, 0], -1))
    calibration = class_calibration(ClassCalibration([0.6, 0.3, 0.1], True), claimed, scoring_set)
    misses = calibration(claimed, scoring_set.episodes).mean() - special.softmax(logits, -1)
    assert np.abs(misses).mean() < 0.015


def test_a_class_that_the_support_set_lacks_gets_the_rate_that_such_tasks_have():
    random = np.random.default_rng(0)
    support, y = (1 * (random.random((600, rows)) < 0.1) for rows in (5, 40))
    share = np.broadcast_to(support.mean(1)[:, None], y.shape)
    scoring_set, blind = trial_of(y, support), Categorical(np.stack([1 - share, share], axis=-1))
    calibration = class_calibration(ClassCalibration([0.9, 0.1], False), blind, scoring_set)
    np.testing.assert_allclose(
        calibration(blind, scoring_set.episodes).mean()[..., 1], 0.1, atol=0.03
    )


def test_a_ratings_classes_get_their_stretches_whatever_the_order_of_the_names():
    distribution = dataclasses.replace(
        distribution_around(np.zeros((1, 1, 1))), likelihood=Rating((2, 9, 10), (-1, 0.5))
    )
    distribution = dataclasses.replace(distribution, variances=np.ones_like(distribution.means))
    low, middle, high = np.diff(stats.norm.cdf([-np.inf, -1, 0.5, np.inf]))
    np.testing.assert_allclose(
        RatingClasses([10, 2, 9])(distribution, None).mean()[0, 0], [high, low, middle]
    )


def test_a_method_without_a_variance_gets_each_targets_own():
    y = np.random.default_rng(0).normal(0, [3, 0.5], (400, 50, 2))
    y[::2, :, 1] = np.nan
    distribution = dataclasses.replace(
        distribution_around(np.zeros((400, 100, 1))), likelihood=Several((Normal(),) * 2)
    )
    settings = latent_settings(distribution, trial_of(y), knows_variance=False)
    ends = adjusted(distribution.for_tasks([0]), settings[None]).quantile(0.975)[0, :2]
    assert ends == pytest.approx([1.96 * 3, 1.96 * 0.5], rel=0.08)


def test_calibration_undoes_the_bias_of_a_link():
    random = np.random.default_rng(0)
    rate = np.exp(random.normal(size=(100, 25, 1)))
    distribution = dataclasses.replace(
        distribution_around(np.log(rate) / 2 - 1), likelihood=Count()
    )
    settings = latent_settings(
        distribution, trial_of(1.0 * random.poisson(rate)), knows_variance=False
    )
    assert (
        np.median(np.abs(adjusted(distribution, settings[None]).mean() / rate[..., 0] - 1)) < 0.05
    )


def test_the_auc_is_the_share_of_pairs_in_the_right_order():
    random = np.random.default_rng(0)
    y = random.integers(2, size=(5, 8))
    chance = special.expit(y + random.normal(size=y.shape))
    expected = np.mean(
        [up > down for up, down in itertools.product(chance[y == 1], chance[y == 0])]
    )
    found = area_under_curve(Categorical(np.stack([1 - chance, chance], -1)), trial_of(y))
    assert found == pytest.approx(expected)


def test_the_mixed_model_maximises_the_joint_normals_likelihood(monkeypatch):
    monkeypatch.setattr("metadeconf.auto.predictors.mixed_model._RIDGE", 0)
    random = np.random.default_rng(0)
    x = random.normal(size=(15, 6, 2))
    design = np.concatenate([x, np.ones((15, 6, 1))], axis=-1)
    z = design[..., [2, 0]]
    y = (
        design @ [1, -2, 3]
        + (z @ random.normal(size=(15, 2, 1)))[..., 0]
        + random.normal(0, 0.5, (15, 6))
    )

    def covariance(free):
        factor = np.array([[free[3], 0], [free[4], free[5]]])
        return z @ factor @ factor.T @ z.mT + np.exp(free[6]) * np.eye(6)

    def deviance(free):
        residuals, joint = (y - design @ free[:3])[..., None], covariance(free)
        return (residuals.mT @ np.linalg.solve(joint, residuals)).sum() + np.linalg.slogdet(joint)[
            1
        ].sum()

    best = optimize.minimize(deviance, [0, 0, 0, 1, 0, 1, 0]).x
    owners = np.arange(90) // 6
    model = MixedModel(
        *maximum_likelihood(x.reshape(90, 2), y.reshape(90, 1), owners, [0], np.ones(90)), None
    )
    np.testing.assert_allclose(model.fixed[:, 0], best[:3], atol=1e-3)
    joint, mean = covariance(best), design @ best[:3]
    gain = joint[:, 4:, :3] @ np.linalg.inv(joint[:, :3, :3])
    support = Rows(x[:, :4], y[:, :4, None], np.tile(np.arange(4) < 3, (15, 1)))
    predicted = model.predict(Episodes(support, Rows(x[:, 4:], None, None))).mean()[..., None]
    np.testing.assert_allclose(
        predicted, mean[:, 4:, None] + gain @ (y - mean)[:, :3, None], atol=3e-3
    )


def test_a_column_that_sets_a_tasks_level_or_shape_is_told_from_random_codes():
    random = np.random.default_rng(0)
    level, slope, bend = random.normal(size=(3, 80, 1))
    x = random.normal(size=(80, 30, 1))
    y = (level + slope * x[..., 0] + bend**2 + random.normal(size=(80, 30)))[..., None]
    columns = {f"code{number}": random.normal(size=(80, 1)) for number in range(400)}
    columns |= {"level": level, "slope": slope, "bend": bend, "id": np.eye(80)}
    related = related_columns(columns, task_signatures(x, y, np.ones((80, 30), bool)))
    assert [name for name in related if "code" not in name] == ["level", "slope", "bend"]
    assert len(related) - 3 <= stats.binom.ppf(0.999, 400, 0.02)


@given(
    st.sampled_from(["model.json", "weights.npz"]),
    st.floats(0, 1, exclude_max=True),
    st.integers(0, 7),
)
def test_no_flipped_bit_changes_an_archive_in_silence(tmp_path_factory, name, where, bit):
    folder = tmp_path_factory.mktemp("archive") / "model"
    write_archive(folder, {"weights": np.arange(500.0), "scale": [1.25] * 50})
    content = bytearray((folder / name).read_bytes())
    content[int(where * len(content))] ^= 1 << bit
    (folder / name).write_bytes(content)
    try:
        stored = read_archive(folder)
    except md.InputError:
        return
    assert (stored["weights"].tolist(), stored["scale"]) == (list(range(500)), [1.25] * 50)


def test_an_error_in_one_worker_stops_the_others():
    workers = Workers()

    def work(item):
        while item:  # It would never end, unless it were told to.
            workers.check_in()
        raise md.InputError("the first")

    with pytest.raises(md.InputError, match="the first"):
        workers.map(work, [0, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("lead", "words"),
    [
        ((0.25, 0.1, 40), "25% lower than that of boosted trees .* clearly better"),
        ((0.25, 0.5, 40), "may be equally good"),
        ((0.25, 0.1, 4), "too few tasks"),
        ((-0.25, 0.1, 40), "25% higher .* clearly worse"),
    ],
)
def test_the_conclusion_claims_no_more_than_was_shown(lead, words):
    prior, trees = (SimpleNamespace(method=Method.named(name)) for name in ("prior", "trees+drop"))
    rivalry = Rivalry(Choice.of(prior), None, None, trees, Estimate(*lead))
    assert pd.Series([rivalry.conclusion("squared error")]).str.contains(words).all()
