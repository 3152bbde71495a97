"""States and work directories of each stored format open, predict the same and go on training."""

import shutil

import chex
import numpy as np
import optax
import pytest
from helpers import ROOT
from stored_states import EPISODES, KEY, LEARNERS, RESUMED, STEPS, predictions, trained

import metadeconf as md


@pytest.fixture(scope="module", params=[2, 3])
def samples(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"format{request.param}_")
    shutil.unpack_archive(ROOT / f"tests/states_in_format_{request.param}.zip", folder)
    return folder


@pytest.fixture(scope="module")
def learners():
    return {name: build() for name, build in LEARNERS.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_a_stored_state_predicts_as_it_did_and_goes_on(samples, learners, name, tmp_path):
    learner, expected = learners[name], np.load(samples / name / "predictions.npy")
    state = md.load(samples / name / "state", learner)
    np.testing.assert_allclose(predictions(learner, state), expected, atol=2e-5)
    stepped, _ = md.meta_step(learner, state, KEY, EPISODES)
    assert stepped.step == STEPS + 1
    assert 1e-4 < optax.tree.norm(optax.tree.sub(stepped.params, state.params)) < 0.1
    md.save(tmp_path, stepped)
    chex.assert_trees_all_equal(md.load(tmp_path, learner), stepped)


@pytest.mark.parametrize("name", RESUMED)
def test_a_stored_run_resumes(samples, learners, name):
    learner = learners[name]
    expected, _ = md.meta_step(learner, md.load(samples / name / "state", learner), KEY, EPISODES)
    for _ in range(2):  # The second call reads what the first has added.
        resumed = trained(learner, STEPS + 1, samples / name / "run")
        chex.assert_trees_all_close(resumed.params, expected.params, atol=1e-5)


def test_averages_that_were_never_kept_are_not_exported_as_real(samples, learners):
    def mean(state):
        return md.weights(learner, state)["batch_stats"]["BatchNorm_0"]["mean"]

    learner = learners["batch_norm"]
    state = md.load(samples / "batch_norm/state", learner)
    assert np.isnan(mean(state)).all() == samples.name.startswith("format2")
    assert np.abs(mean(md.meta_step(learner, state, KEY, EPISODES)[0])).max() > 0.1
