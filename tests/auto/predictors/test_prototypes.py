"""The nearest class mean, and the metric that training classes give."""

import numpy as np
import pandas as pd
from helpers import quick_fits
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

from metadeconf import auto
from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.prototypes import Prototypes

RANDOM = np.random.default_rng(0)


def test_nearest_is_scikit_learns_nearest_centroid_of_unit_rows():
    known, asked, y = RANDOM.normal(size=(12, 4)), RANDOM.normal(size=(200, 4)), np.arange(12) % 3
    support = Rows(known[None], y[None], np.arange(12)[None] < 10)
    chances = Prototypes(4).predict(Episodes(support, Rows(asked[None], None, None))).mean()[0]
    rival = NearestCentroid().fit(normalize(known[:10]), y[:10])
    np.testing.assert_array_equal(chances.argmax(1), rival.predict(normalize(asked)))


@quick_fits()
def test_metric_discounts_a_direction_that_varies_within_every_class():
    classes = np.arange(400) % 20
    x = RANDOM.normal(size=(20, 8))[classes] * 0.3 + RANDOM.normal(size=(400, 8)) * 0.05
    table = pd.DataFrame(x + RANDOM.normal(size=(400, 1))).assign(kind=[f"k{n}" for n in classes])
    results = auto.fit(table, target="kind", shots=1, method="metric", verbose=False)
    assert (
        results.test.mean
        > 0.9
        > 0.7
        > auto.fit(table, target="kind", shots=1, method="nearest").test.mean
    )
