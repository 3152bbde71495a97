import numpy as np
import pytest
from flax import linen as nn
from helpers import KEY

import metadeconf as md
from metadeconf.sources.cache import cached

BLOBS = np.repeat(np.arange(3), 50)
X = (4 * np.eye(3)[BLOBS] + 0.1 * np.random.default_rng(0).normal(size=(150, 3))).astype("f4")
MODEL = md.models.mlp((16,), batch_norm=True)


def cluster(x=X, y=BLOBS, model=MODEL, **options):
    return md.data.cluster_bins(model, KEY, x, y, 3, **{"steps": 20, "cache": False, **options})


def test_separate_blobs_get_separate_bins_and_held_out_rows_shape_nothing():
    fit_on = np.arange(150) % 5 > 0
    bins = cluster(fit_on=fit_on)
    assert len(set(zip(BLOBS, bins, strict=True))) == len(set(bins)) == 3
    altered = cluster(np.where(fit_on[:, None], X, 100), np.where(fit_on, BLOBS, 9), fit_on=fit_on)
    np.testing.assert_array_equal(altered[fit_on], bins[fit_on])


def test_bins_are_computed_once_for_each_model_and_data_set(tmp_path):
    cluster(cache=tmp_path)
    (stored,) = tmp_path.glob("bins-*")
    np.savez(stored, bins=np.full(150, 2))
    assert (cluster(cache=tmp_path) == 2).all()
    assert len(set(cluster(X + 1, cache=tmp_path))) == 3
    other = md.models.mlp((16,), batch_norm=True, activation=nn.tanh)
    assert len(set(cluster(model=other, cache=tmp_path))) == 3


def test_models_that_differ_only_in_training_do_not_share_a_cache(tmp_path):
    for rate in (0.1, 0.2):
        cluster(model=nn.Sequential([MODEL, nn.Dropout(rate, deterministic=False)]), cache=tmp_path)
    assert len(list(tmp_path.glob("classifier-*"))) == 2


@pytest.mark.parametrize("kept_bytes", [0, 10, 200])
def test_a_damaged_cache_is_rebuilt(tmp_path, kept_bytes):
    path = tmp_path / "cache.npz"
    cached(path, lambda: {"a": np.arange(100)})
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert cached(path, lambda: {"a": np.arange(3)})["a"].tolist() == [0, 1, 2]
    assert cached(path, dict)["a"].tolist() == [0, 1, 2]


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="METADECONF_CACHE"):
        assert cached(tmp_path / "file" / "cache.npz", lambda: {"a": 1}) == {"a": 1}
