"""`fit` with `method="auto"`, with nothing patched."""

import numpy as np
import pytest
from shortcut_table import ANSWERS, KNOWN, QUERY, SUPPORT

from metadeconf import auto


@pytest.mark.slow
def test_the_default_blends_on_validation_tasks_and_leaves_the_shortcut_alone(tmp_path):
    results = auto.fit(KNOWN, workdir=tmp_path, task="task", target="y", steps=100)
    scores = {
        candidate["method"]: candidate["validation"]["mean"] for candidate in results.candidates
    }
    expected = {"maml", "paper", "mixed", "trees", "prior", "stacked", "boosted"}
    assert expected <= {name.split("+")[0] for name in scores}
    assert {"prior+noise+shrink", "prior+noise+drop"} <= scores.keys()
    assert (results.method, results.passed) == ("blend", {})
    assert scores["blend"] < 1.02 * min(scores.values())
    assert not results.needs_jax
    assert sum(results.weights.values()) == pytest.approx(1)
    predictions, recoded = (
        results.predict(support=SUPPORT.assign(code1=code), query=QUERY.assign(code1=code))
        for code in (0, 2)
    )
    assert (predictions.prediction - recoded.prediction).abs().mean() < 1  # A tenth of the noise.
    # Three slopes from ten rows cannot do better than about 1.5 times the noise's variance of 100.
    assert np.square(predictions.prediction - ANSWERS.y).mean() < 300
    assert (
        0.85 < ANSWERS.y.between(predictions.prediction_low, predictions.prediction_high).mean() < 1
    )
    found = auto.audit(tmp_path)
    assert (found.verdict, found.plain_maml.metric) == ("adapts", "mse")
    assert set(list(results.plots["importance"])[:3]) == {"x0", "x1", "x2"}
