"""Molecules' results in other tasks: what is read, what stays hidden, and where it comes from."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import quick_fits

import metadeconf as md
from metadeconf import auto
from metadeconf.auto.dataset.compounds import read_molecules
from metadeconf.auto.dataset.loading import load_dataset, open_data
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.predictors.evidence import FIRST_SETTINGS, TaskEvidence
from metadeconf.auto.predictors.methods import Method

pytest.importorskip("rdkit", reason="needs the drug extra")
RANDOM = np.random.default_rng(0)
SMILES = [f"{'C' * n}{end}" for n in range(1, 9) for end in ("O", "N", "S", "F", "Cl")]
# No structure tells a molecule's potency, and only other assays do.
POTENCY = RANDOM.normal(size=40)
ASSAYS = pd.DataFrame(
    {"assay": np.repeat([f"a{n}" for n in range(21)], 40), "smiles": SMILES * 21}
).assign(y=np.tile(POTENCY, 21) + 0.1 * RANDOM.normal(size=840))
KNOWN, SUPPORT, QUERY = ASSAYS[:800], ASSAYS[800:805], ASSAYS[805:]
ROLES = {"task": "assay", "target": "y", "smiles": "smiles", "shots": 5}


def training_compounds(table, **options):
    settings = Settings(**ROLES, **options)
    dataset = load_dataset(open_data(table, settings), settings)
    among = dataset.tasks.in_split("train")
    return Method("profiles").training_set(dataset, among, 0).compounds, dataset.tasks


def terms(compounds, rows, shots=5):
    return TaskEvidence(
        FIRST_SETTINGS, compounds, rows, POTENCY[:shots], compounds.visible_to(rows[0])
    ).terms()


def test_a_profile_holds_each_tasks_standard_score_of_the_parent_molecule():
    salted = pd.DataFrame({"assay": "small", "smiles": ["NC.Cl", "CN", "CO"], "y": [1, 3, 8]})
    compounds, _ = training_compounds(pd.concat([KNOWN, salted], ignore_index=True))
    scores = KNOWN.groupby("assay").y.transform(lambda y: (y - y.mean()) / y.std(ddof=0))
    expected = pd.Series(scores.to_numpy()[1::40], KNOWN.assay[1::40]).to_dict() | {"small": -1}
    profile = compounds.known.profiles.toarray()[compounds.profile_rows[1]]
    assert dict(zip(compounds.known.tasks, profile, strict=True)) == pytest.approx(expected, 1e-5)


def test_one_table_gives_a_salt_its_parent_and_for_a_fit_in_format_1_itself():
    table = open_data(pd.DataFrame({"smiles": ["CN", "NC.Cl"]}), Settings())
    (parents, _), (plain, _) = (
        read_molecules(table, "smiles", standard) for standard in (True, False)
    )
    assert (parents[0] == parents[1]).all()
    assert (plain[0] != plain[1]).any()


def test_no_label_of_a_tasks_own_group_or_of_a_held_out_task_reaches_its_evidence():
    table = KNOWN.assign(lab=KNOWN.index // 80)
    table.loc[table.index % 80 < 4, "assay"] += ", too small to train on"
    compounds, tasks = training_compounds(table, group="lab")
    rows = np.flatnonzero(tasks.owners == tasks.in_split("train").argmax())
    hidden = (table.lab == table.lab[rows[0]]) | ~table.lab.isin(
        table.lab[table.assay.isin(tasks.names_in("train"))]
    )

    def with_other_labels(where):
        changed = table.assign(y=table.y.mask(where, RANDOM.normal(size=800)))
        return terms(training_compounds(changed, group="lab")[0], rows)

    np.testing.assert_allclose(with_other_labels(hidden), terms(compounds, rows), atol=1e-5)
    assert not np.allclose(with_other_labels(~hidden), terms(compounds, rows), atol=0.01)


@pytest.mark.parametrize("shots", [0, 1, 5])
def test_evidence_does_not_depend_on_the_other_queries(shots):
    compounds, _ = training_compounds(KNOWN.drop(KNOWN.index[40:][::3]))
    every, few = (terms(compounds, np.arange(end), shots) for end in (40, 7))
    assert np.isfinite(every).all()
    np.testing.assert_allclose(few, every[: len(few)], atol=1e-4)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assays")
    KNOWN.to_csv(folder / "assays.csv", index=False)
    with quick_fits(audit=True), pytest.MonkeyPatch.context() as patch:
        patch.setattr("metadeconf.auto.predictors.profiles._LEAST_EPISODES", 60)
        return folder, auto.fit(
            folder / "assays.csv", workdir=folder / "fit", method="profiles", **ROLES
        )


def error(predictions):
    return np.square(predictions.prediction - QUERY.y).mean()


@pytest.mark.slow
def test_predict_reads_other_tasks_results_from_the_fitted_file(fitted, tmp_path):
    (folder, results), new = fitted, {"support": SUPPORT, "query": QUERY}
    predictions, file = auto.predict(folder / "fit", **new), folder / "assays.csv"
    assert error(predictions) < 0.4 * error(results.predict(known="none", **new))
    assert "of its lead over a constant needs no support set" in results.audit().report.explanation
    assert not any(b"CCCCCl" in path.read_bytes() for path in (folder / "fit").rglob("*.*"))
    KNOWN[::-1].to_csv(file, sep=";")
    pd.testing.assert_frame_equal(auto.predict(folder / "fit", **new), predictions)

    KNOWN[1:].to_csv(file)
    with pytest.raises(md.InputError, match=r"has changed.*--known"):
        auto.predict(folder / "fit", **new)
    file.unlink()
    with pytest.raises(md.InputError, match=r"is gone.*--known"):
        auto.predict(folder / "fit", **new)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(results)).predict(**new), predictions)
    # The new task's own rows are among these, and must not give its answers away.
    given = auto.predict(folder / "fit", known=ASSAYS, **new)
    np.testing.assert_allclose(given.prediction, predictions.prediction, atol=1e-3)

    with pytest.warns(auto.DataWarning, match="results of 'a20' repeat"):
        unnamed = {name: rows.drop(columns="assay") for name, rows in new.items()}
        np.testing.assert_allclose(
            results.predict(known=ASSAYS, **unnamed).prediction, given.prediction
        )
    coded = KNOWN.assign(y=KNOWN.y.mask(KNOWN.index % 3 == 0, 0))
    with pytest.warns(auto.DataWarning, match="267 rows with no label"):
        results.predict(known=coded, missing="y=0", **new)
    with pytest.raises(md.InputError, match=r"no usable result.*does not parse"):
        results.predict(known=KNOWN.assign(smiles="C("), **new)

    results.save(tmp_path)
    (tmp_path / "source.json").unlink()  # As after a fit on a DataFrame.
    with pytest.warns(auto.DataWarning, match="only the structures"):
        assert error(auto.predict(tmp_path, **new)) == error(results.predict(known="none", **new))
