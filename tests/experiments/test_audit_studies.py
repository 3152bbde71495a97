"""The tables with planted shortcuts, and how the audit's answers on them are counted."""

import numpy as np
import pandas as pd
import pytest

from experiments.datasets.grouped_tables import SHORTCUTS
from experiments.datasets.planted import with_new_tasks
from experiments.shortcuts import audits


@pytest.mark.parametrize("kind", SHORTCUTS)
def test_a_planted_shortcut_names_each_task_and_changes_nothing_else(kind):
    table = with_new_tasks("level", "nothing", tasks=30, seed=0, shots=5)
    planted = table.with_shortcut(kind)
    assert set(table.train.task).isdisjoint(table.query.task)
    pd.testing.assert_frame_equal(planted.query[table.query.columns], table.query)
    rows = pd.concat([planted.train, planted.support, planted.query])
    codes = pd.Series(pd.factorize(rows.code0)[0] if kind == "id" else rows.code0.to_numpy())
    within = codes.groupby(rows.task.to_numpy()).var().mean() / codes.var()
    assert within == pytest.approx(0.09 / 1.09 * (kind == "noisy_id"), abs=0.02)


def test_flags_names_and_intervals_are_counted_against_the_truth():
    def record(error, verdict="adapts", columns=(), cost=None):
        return {"error": error, "verdict": verdict, "columns": columns, "cost": cost}

    without = [record(0.9), record(1.1)]
    harmful = [
        record(1.1, "memorized", ["id"], {"value": 0.2, "low": 0.1, "high": 0.3}),
        record(1.3, columns=["age", "id"]),
    ]
    harmless = [record(1.05, "memorized", ["id"], {"value": 0.2, "low": 0.1, "high": 0.3})]
    rows = pd.DataFrame(
        [
            row
            for records in (harmful, harmless)
            for row in audits.audits_beside_truth(records, without, ["id"])
        ]
    )
    np.testing.assert_allclose(rows["true cost"], [0.2, 0.2, 0.05])
    text = audits.detection_summary(rows)
    assert "in 2 of 3 fits. Of those, 1 are flagged, and 1 name" in text
    assert "holds the true one in 1 of 2 fits" in text
