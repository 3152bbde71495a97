"""What a release stored must open, and predict as it did.

Each archive holds very short fits to generated tables, and what they predicted when they were
stored. Never rebuild one. A new format gets a migration, and an archive of its own.
"""

import json
import shutil

import pandas as pd
import pytest
from helpers import ROOT

import metadeconf as md
from metadeconf import auto

pytestmark = pytest.mark.filterwarnings("ignore::metadeconf.auto.DataWarning")


def assert_predicts_as_it_did(workdir, inputs, expected, **options):
    files = {name: inputs / f"{name}.csv" for name in ("support", "query")}
    predicted = auto.predict(workdir, **files, **options)
    added = "^(prediction|probability|expected)"
    pd.testing.assert_frame_equal(
        predicted.filter(regex=added).reset_index(drop=True).apply(pd.to_numeric),
        pd.read_csv(expected).filter(regex=added),
        check_dtype=False,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("version", "method"),
    [
        *((1, method) for method in ("paper", "mixture", "gp", "trees")),
        *((2, method) for method in ("stacked", "boosted", "mixed")),
        *((3, method) for method in ("auto", "boosted", "mixed", "prior")),
    ],
)
def test_a_stored_fit_predicts_and_audits_as_it_did(version, method, tmp_path):
    shutil.unpack_archive(ROOT / f"tests/fits_in_format_{version}.zip", tmp_path)
    workdir = tmp_path / method
    assert_predicts_as_it_did(workdir, tmp_path, tmp_path / f"{method}.csv")
    stored = json.loads((workdir / "results.json").read_text())
    assert stored["format_version"] == version
    assert auto.audit(workdir).verdict == stored["audits"][stored["method"]]["verdict"]


def test_a_stored_fit_on_molecules_finds_each_term_in_its_place(tmp_path):
    pytest.importorskip("rdkit", reason="needs the drug extra")
    shutil.unpack_archive(ROOT / "tests/molecule_fit_in_format_2.zip", tmp_path)
    known, expected = tmp_path / "known.csv", tmp_path / "predicted.csv"
    assert_predicts_as_it_did(tmp_path / "fit", tmp_path, expected, known=known)


def test_a_work_directory_in_format_1_knows_its_data_and_is_saved_whole_in_the_current_one(
    tmp_path,
):
    """This one has an order, dates and every cure that alters rows."""
    shutil.unpack_archive(ROOT / "tests/work_directory_in_format_1.zip", tmp_path)
    workdir, known = tmp_path / "fit", pd.read_csv(tmp_path / "known.csv")
    options = {"task": "task", "target": "y", "order": "n", "shots": 4, "steps": 20}
    options |= {"method": "gp+drop+center+center_inputs", "workdir": workdir}
    before = (workdir / "results.json").read_bytes()
    auto.fit(tmp_path / "known.csv", **options).save(tmp_path / "saved")
    assert (workdir / "results.json").read_bytes() == before
    for folder in (workdir, tmp_path / "saved"):
        assert_predicts_as_it_did(folder, tmp_path, tmp_path / "predicted.csv")
    with pytest.raises(md.InputError, match="other data"):
        auto.fit(known.assign(x0=known.x0 + 0.1), **options)


def test_a_default_fit_in_format_2_keeps_its_blend_and_its_wider_intervals(tmp_path):
    """Its queries have empty and far inputs, another period, and a task with no support rows."""
    shutil.unpack_archive(ROOT / "tests/default_fit_in_format_2.zip", tmp_path)
    options = {"task": "task", "target": "y", "order": "n", "shots": 4, "steps": 40}
    auto.fit(tmp_path / "known.csv", workdir=tmp_path / "fit", **options).save(tmp_path / "saved")
    for folder in ("fit", "saved"):
        assert_predicts_as_it_did(tmp_path / folder, tmp_path, tmp_path / "predicted.csv")
