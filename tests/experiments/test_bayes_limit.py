import jax
import numpy as np
import pytest
from helpers import KEY
from scipy.stats import truncnorm

from experiments import sinusoid
from experiments.bayes_limit import bayes_errors
from experiments.datasets.sinusoids import FAMILIES
from experiments.harness.launch import all_flags


def test_the_limit_for_one_amplitude_is_the_mean_of_a_truncated_normal():
    flags = all_flags("sinusoid", sinusoid.define_flags).parse(["--family=amplitude"], "")
    family, episodes = FAMILIES["amplitude"], sinusoid.build(flags).test.sample(KEY, 4)
    support, query = jax.device_get(episodes)
    known, asked = np.sin(support.x[..., 0]), np.sin(query.x[..., 0])
    power = np.square(known).sum(1)
    centre, spread = (known * support.y[..., 0]).sum(1) / power, family.noise / np.sqrt(power)
    low, high = ((end - centre) / spread for end in family.ranges[0])
    amplitude = truncnorm.mean(low, high, centre, spread)
    expected = np.square(amplitude[:, None] * asked - query.y[..., 0]).mean(1)
    assert bayes_errors(family, episodes) == pytest.approx(expected, rel=0.05, abs=1e-5)
