import chex
import jax
import numpy as np
import pytest
from helpers import KEY, ROOT, benchmark_of

from experiments import sinusoid
from experiments.datasets.sinusoids import FAMILIES, SinusoidSampler
from experiments.datasets.yin_test_tasks import YinTestSampler
from experiments.harness.flags import settings_of
from experiments.harness.launch import all_flags
from experiments.reproduce.study import Study


def sample(family, code, noisy_queries=False):
    sampler = SinusoidSampler(FAMILIES[family], 5, 20, code, noisy_queries)
    return jax.device_get(sampler.sample(KEY, 500))


def coded_curve(family, x):
    u, code = x[..., :1], x[..., 1:]
    if family in ("amplitude", "notebook"):
        assert code.any((0, 1)).sum() == {"amplitude": 20, "notebook": 16}[family]
        return code @ np.linspace(0.1, 4, 20)[:, None] * np.sin(u)
    parts = np.split(code, [10, 20], -1)
    if family == "joint":
        pairs = code[..., :100].reshape(*code.shape[:2], 10, 10)
        parts = [pairs.sum(-2), code[..., 100:], pairs.sum(-1)]
    if family == "one_frequency":
        parts = [parts[0], np.eye(10)[3], parts[1]]  # The fourth frequency is 1.
    amplitude, frequency, phase = (
        part @ np.linspace(*ends, 10)[:, None]
        for part, ends in zip(parts, [(0.1, 5), (0.5, 2), (0, 2 * np.pi)], strict=True)
    )
    return amplitude * np.sin(frequency * u + phase)


@pytest.mark.parametrize(
    ("family", "columns", "noise"),
    [
        ("paper", 31, 0.3),
        ("joint", 111, 0.3),
        ("one_frequency", 21, 0.3),
        ("amplitude", 21, 0.1),
        ("notebook", 21, 0.1),
    ],
)
def test_a_training_tasks_code_gives_its_curve(family, columns, noise):
    support, query = sample(family, "exact")
    chex.assert_shape(support.x, (500, 5, columns))
    np.testing.assert_allclose(query.y, coded_curve(family, query.x), atol=1e-4)
    for rows in (support, sample(family, "exact", noisy_queries=True).query):
        assert (rows.y - coded_curve(family, rows.x)).std() == pytest.approx(noise, rel=0.05)
    np.testing.assert_allclose([query.x[..., 0].min(), query.x[..., 0].max()], [-5, 5], atol=0.02)


@pytest.mark.parametrize("code", ["random", "nearest"])
def test_held_out_tasks_are_off_the_grid(code):
    query = sample("amplitude", code).query
    sine = np.sin(query.x[..., 0])
    amplitude = (query.y[..., 0] * sine).sum(1) / (sine**2).sum(1)
    coded = np.linspace(0.1, 4, 20)[query.x[:, 0, 1:].argmax(1)]
    assert len(np.unique(amplitude.round(4))) > 450
    if code == "nearest":
        assert np.abs(amplitude - coded).max() < 3.9 / 19 / 2 + 1e-4
    else:
        assert abs(np.corrcoef(amplitude, coded)[0, 1]) < 0.15


@pytest.mark.parametrize("code", ["random", "nearest"])
def test_held_out_tasks_have_only_codes_that_training_used(code):
    used = sample("notebook", code).query.x[..., 1:].any((0, 1))
    np.testing.assert_array_equal(used, np.arange(20) < 16)


def test_ordinary_tasks_are_clean_shifted_sines_with_no_code():
    support, query = sample("ordinary", "exact")
    chex.assert_shape(support.x, (500, 5, 1))
    u, y = (np.concatenate(sides, axis=1) for sides in zip(support[:2], query[:2], strict=True))
    basis = np.concatenate([np.sin(u), np.cos(u)], axis=-1)
    fitted = np.linalg.pinv(basis) @ y
    np.testing.assert_allclose(basis @ fitted, y, atol=1e-4)
    a, b = fitted[..., 0].T
    assert np.quantile(np.hypot(a, b), [0, 0.5, 1]) == pytest.approx([0.1, 2.55, 5], abs=0.2)
    assert np.quantile(np.arctan2(b, a), [0, 0.5, 1]) == pytest.approx([0, 1.57, 3.14], abs=0.2)


def test_yins_test_tasks_are_those_of_seeds_0_to_99():
    support, query = jax.device_get(YinTestSampler(5).sample(KEY, 300))
    inputs = np.stack([np.random.RandomState(seed).uniform(-5, 5, 5) for seed in range(100)])
    amplitudes = np.array([np.random.RandomState(seed).uniform(0.1, 4) for seed in range(100)])
    distances = np.abs(support.x[:, None, :, 0] - inputs).max(-1)
    assert distances.min(1).max() < 1e-5
    seeds = distances.argmin(1)
    assert len(set(seeds)) > 85
    for rows, noise in ((support, 0.1 * 2**0.5), (query, 0.1)):
        errors = rows.y[..., 0] - amplitudes[seeds, None] * np.sin(rows.x[..., 0])
        assert np.sqrt(np.mean(errors**2)) == pytest.approx(noise, rel=0.06)


def test_the_table_1_flagfile_has_narrow_inputs_and_is_the_tables_own_reading():
    flagfile = ["--flagfile=experiments/flagfiles/sinusoid_table1.cfg"]
    benchmark = benchmark_of(sinusoid, *flagfile)
    for sampler in (benchmark.train, benchmark.test):
        assert 0.95 < np.abs(sampler.sample(KEY, 8).query.x[..., 0]).max() <= 1
    cell = Study("cpu", ROOT).cell("narrow_10", "maml")
    by_file, by_cell = (
        settings_of(all_flags("sinusoid", sinusoid.define_flags).parse(arguments, ""))
        for arguments in ([*flagfile, "--test_shots=10"], cell.arguments(cell.values[0], 0))
    )
    assert by_file == by_cell
