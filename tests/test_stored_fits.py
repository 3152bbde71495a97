"""What an earlier release stored must open, and predict as it did.

The archive holds fits of 20 steps to a generated table, and what each predicted when it was stored.
Never rebuild it. A new format gets a migration, and an archive of its own.
"""

import json
import shutil

import pandas as pd
import pytest
from helpers import ROOT

from metadeconf import auto


@pytest.mark.parametrize("method", ["paper", "mixture", "gp", "trees"])
def test_a_fit_in_format_1_predicts_and_audits_as_it_did(method, tmp_path):
    shutil.unpack_archive(ROOT / "tests/fits_in_format_1.zip", tmp_path)
    workdir = tmp_path / method
    predicted = auto.predict(
        workdir, support=tmp_path / "support.csv", query=tmp_path / "query.csv"
    )
    pd.testing.assert_frame_equal(
        predicted.filter(like="prediction").reset_index(drop=True),
        pd.read_csv(tmp_path / f"{method}.csv").filter(like="prediction"),
        check_dtype=False,
        atol=1e-4,
    )
    stored = json.loads((workdir / "results.json").read_text())
    assert auto.audit(workdir).verdict == stored["audits"][stored["method"]]["verdict"]
