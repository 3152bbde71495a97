"""pQSAR and FS-Mol."""

import gzip
import io
import json
import pickle
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, benchmark_of, results_of, write_files
from scipy import stats

import metadeconf as md
from experiments import drug
from experiments import fsmol as fsmol_experiment
from experiments.benchmarks import fsmol_protocol
from experiments.datasets import fsmol, pqsar
from metadeconf.sources import molecules

Chem = pytest.importorskip("rdkit.Chem", reason="needs the drug extra")

SMILES = [f"{'C' * length}{end}" for length in range(1, 5) for end in ("O", "N", "Cl", "[O-]", "S")]
SIZES = {1: 20, 2: 6, 3: 16, 4: 8, 5: 18, 6: 9}
SPLITS = {"train": [1, 2, 3], "val": [4], "test": [5, 6]}
ACTIVITIES = np.random.default_rng(0).normal(5, 1, (7, 20)).round(2)


def morgan(smiles):
    from rdkit.Chem import rdMolDescriptors

    return np.array(
        rdMolDescriptors.GetMorganFingerprintAsBitVect(Chem.MolFromSmiles(smiles), 2, 1024)
    )


def pqsar_files(extra="", splits=SPLITS, stored=False):
    lines = [
        f"CHEMBL{n} {assay} {ACTIVITIES[assay, n]} 5.0 {'TST' if n % 2 else 'TRN'}\n"
        for assay, size in SIZES.items()
        for n in range(size)
    ]
    files = {
        "ci9b00375_si_002.txt": f"Table S2\nPage 1\n\n{''.join(lines)}{extra}".encode() + b"\xff",
        "drug_split_id_group1.pickle": pickle.dumps(splits),
    }
    if stored:
        content = io.BytesIO()
        np.save(content, {f"CHEMBL{n}": morgan(smiles) for n, smiles in enumerate(SMILES)})
        return files | {"compound_fp.npy": content.getvalue()}
    wrapped = (f"CHEMBL{n},{text[:2]}\nPage 2\n\n{text[2:]}\n" for n, text in enumerate(SMILES))
    others = "CHEMBL50,C1CC\nCHEMBL51,OC\n"
    return files | {
        "ci9b00375_si_003.txt": f"ID,SMILES\n{''.join(wrapped).replace('-', '‐')}{others}"
    }


def measured(assays, name):
    """By SMILES: the activity, and whether it is in the support set."""
    smiles_of = {np.packbits(morgan(smiles)).tobytes(): smiles for smiles in SMILES}
    return {
        smiles_of[assays.packed[row].tobytes()]: (
            pytest.approx(assays.activities[row]),
            None if assays.in_support is None else assays.in_support[row],
        )
        for row in np.flatnonzero(assays.assays == name)
    }


def test_fingerprints_in_parallel_are_rdkits_and_are_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(molecules, "_CHUNK", 15)
    given = [*SMILES, "OC", "C1CC", "", "CC O", "CC‐O"]
    packed, compounds = molecules.fingerprints(given, tmp_path)
    np.testing.assert_array_equal(np.unpackbits(packed[:20], axis=-1), list(map(morgan, SMILES)))
    assert len(set(compounds[:20])) == 20
    assert compounds[20:].tolist() == [compounds[0], "", "", "", ""]
    monkeypatch.setattr(molecules, "_in_parallel", None)
    np.testing.assert_array_equal(molecules.fingerprints(given, tmp_path).packed, packed)


@pytest.mark.parametrize("stored", [False, True])
def test_pqsar_gives_each_compound_its_fingerprint_activity_and_set(tmp_path, stored):
    files = pqsar_files("CHEMBL8 4 ‐0.5 ‐1 TST\n", stored=stored)
    assays = pqsar.load(write_files(tmp_path, files), 1)
    expected = {SMILES[n]: (ACTIVITIES[4, n], n % 2 == 0) for n in range(8)}
    assert measured(assays, "4") == expected | {SMILES[8]: (-0.5, False)}
    assert [names.tolist() for names in assays.splits] == [["1", "2", "3"], ["4"], ["5", "6"]]


def test_untidy_measurements_follow_the_rules_and_are_counted(tmp_path):
    untidy = "CHEMBL9 2 >10000 5 TRN\nCHEMBL9 2 NA 5 TRN\nCHEMBL50 2 5 5 TRN\nCHEMBL51 2 9 5 TST\n"
    constant = "CHEMBL1 7 4 5 TRN\nCHEMBL2 7 4 5 TST\nCHEMBL3 7 4 5 TST\n"
    no_support = "CHEMBL1 8 4 5 TST\nCHEMBL2 8 5 5 TST\nCHEMBL3 8 6 5 TST\n"
    files = pqsar_files(untidy + constant + no_support, SPLITS | {"train": [1, 2, 3, 7, 8]})
    assays = pqsar.load(write_files(tmp_path, files), 1)
    assert assays.counts == {
        "measurements": 87,
        "without_potency": 1,
        "bounds_or_inexact": 1,
        "unparsed_smiles": 1,
        "repeats_merged": 1,
        "assays_too_small": 1,
        "assays_with_constant_labels": 1,
        "compounds_kept": 77,
    }
    assert measured(assays, "2")["CO"] == ((ACTIVITIES[2, 0] + 9) / 2, True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (pqsar_files("CHEMBL3 6 4."), r"Line 81 of .*si_002\.txt is not a measurement"),
        (pqsar_files("CHEMBL99 6 4 5 TST"), r"si_003\.txt lacks 1 measured compounds"),
        (pqsar_files(splits=SPLITS | {"val": [9]}), r"si_002\.txt lacks 1 assays"),
        (pqsar_files(splits=SPLITS | {"val": [7]}, extra="CHEMBL1 7 4 5 TRN"), "too small 1"),
        (
            pqsar_files() | {"ci9b00375_si_002.txt": "CHEMBL1 1 –0.5 5 TRN".encode("cp1252")},
            "Line 1 of .* is not a measurement",
        ),
        (pqsar_files(splits={"train": [1]}), "not a dict with train, val, test"),
        (pqsar_files() | {"compound_fp.npy": b"\x93NUMPY"}, r"compound_fp\.npy is truncated"),
        ({"readme.txt": ""}, r"has no drug_split_id_group1\.pickle"),
    ],
)
def test_a_bad_pqsar_file_is_named_with_the_layout(tmp_path, files, message):
    with pytest.raises(md.InputError, match=rf"{message}.*\nExpected: ci9b00375"):
        pqsar.load(write_files(tmp_path, files), 1)


@pytest.mark.parametrize("tail", ["", "CHEM"])
def test_a_text_file_that_ends_within_a_line_gets_a_warning(tmp_path, capsys, tail):
    pqsar.load(write_files(tmp_path, pqsar_files(tail)), 1)
    assert ("si_002.txt ends within a line" in capsys.readouterr().err) == bool(tail)


def test_nanomolar_values_in_place_of_pactivities_are_refused(tmp_path):
    table = "assay_id,fold,smiles,relation,pactivity\nA,train,CO,=,7\nA,train,CN,=,5000\n"
    with pytest.raises(md.InputError, match=r"Line 3 .* pactivity above 20"):
        fsmol.load(write_files(tmp_path, {"activities.csv": table}), 2)


def test_an_assay_in_two_splits_is_refused(tmp_path):
    folder = write_files(tmp_path, pqsar_files(splits=SPLITS | {"test": [5, 3]}))
    with pytest.raises(md.InputError, match="has the assay 3 in two splits"):
        benchmark_of(drug, f"--data_dir={folder}")


def test_held_out_labels_shape_neither_the_bins_nor_the_training_tasks(tmp_path):
    def fitted(extra):
        folder = write_files(tmp_path / str(len(extra)), pqsar_files(extra))
        built = benchmark_of(drug, f"--data_dir={folder}", "--regularizers=bins")
        return built.learner.regularizers[0].label_range, jax.device_get(built.train.sample(KEY, 9))

    np.testing.assert_equal(fitted(""), fitted("CHEMBL19 4 90 5 TRN\nCHEMBL19 5 -90 5 TST\n"))


@pytest.mark.slow
def test_drug_runs_end_to_end_and_its_scores_are_scipys(tmp_path):
    folder = write_files(tmp_path / "data", pqsar_files())
    flagfile = "--flagfile=experiments/flagfiles/drug_paper.cfg"
    results = results_of(drug, folder, tmp_path / "run", flagfile)
    learner = benchmark_of(drug, flagfile, f"--data_dir={folder}", "--test_inner_steps=1").learner
    state, r = md.load(tmp_path / "run" / "model", learner), []
    for assay in SPLITS["test"]:
        x, y = (
            np.array([*map(morgan, SMILES[: SIZES[assay]])], "f4"),
            ACTIVITIES[assay, : SIZES[assay], None],
        )
        predicted = md.predict(learner, md.adapt(learner, state, md.Rows(x[::2], y[::2])), x[1::2])
        r.append(stats.pearsonr(predicted[:, 0], y[1::2, 0])[0])
    r2 = np.square(r)
    assert (results["metric"], results["test"]["tasks"]) == ("r2", 2)
    expected = {"mean_r2": r2.mean(), "median_r2": np.median(r2), "mean_r": np.mean(r)}
    expected |= {"above_0.3": (r2 > 0.3).sum(), "undefined_correlations": 0}
    assert {name: results["assays"][name] for name in expected} == pytest.approx(expected, abs=2e-3)
    assert results["test"]["mean"] == results["assays"]["mean_r2"]


def test_fsmols_published_files_read_as_its_table_does(tmp_path):
    table, files = "assay_id,fold,smiles,relation,pactivity\n", {}
    for assay, fold in enumerate(["train", "train", "valid", "test"]):
        lines, percent = "", assay == 1
        for n, (smiles, activity) in enumerate(zip(SMILES[:5], ACTIVITIES[assay], strict=False)):
            relation, value = ">" if n == 2 else "=", 20 * n if percent else 10 ** (9 - activity)
            table += f"CHEMBL{assay},{fold},{smiles},{relation},{'' if percent else activity}\n"
            record = {"SMILES": smiles, "Relation": relation, "RegressionProperty": str(value)}
            lines += json.dumps(record) + "\n"
        files[f"fs-mol/{fold}/CHEMBL{assay}.jsonl.gz"] = gzip.compress(lines.encode())
    loose = write_files(tmp_path / "loose", files)
    published = fsmol.load(tmp_path / shutil.make_archive(tmp_path / "fs-mol", "tar", loose), 4)
    tabled = fsmol.load(write_files(tmp_path / "table", {"activities.csv": table}), 4)
    expected = {SMILES[n]: (ACTIVITIES[3, n], None) for n in (0, 1, 3, 4)}
    assert measured(published, "CHEMBL3") == measured(tabled, "CHEMBL3") == expected
    assert published.counts == tabled.counts
    assert list(map(list, published.splits)) == [["CHEMBL0"], ["CHEMBL2"], ["CHEMBL3"]]

    write_files(loose, {"fs-mol/test/CHEMBL3.jsonl.gz": files["fs-mol/test/CHEMBL3.jsonl.gz"][:-9]})
    with pytest.raises(md.InputError, match=r"CHEMBL3\.jsonl\.gz is truncated.*\nExpected: fs-mol"):
        fsmol.load(loose, 4)


@pytest.mark.parametrize(
    ("values", "labels", "nanomolar"),
    [
        ([20, 90, 260], [0, 1, 1], False),  # An activation of over 200%.
        ([20, 90, 260], [1, 0, 0], True),
        ([2, 9, 60], [1, 1, 0], True),  # Potent molecules alone.
        ([-5, 90, 260], [1, 0, 0], False),
    ],
)
def test_a_published_assays_labels_tell_its_unit(values, labels, nanomolar, tmp_path):
    records = [
        {"SMILES": smiles, "Relation": "=", "RegressionProperty": value, "Property": label}
        for smiles, value, label in zip(SMILES, values, labels, strict=False)
    ]
    files = {"train/CHEMBL1.jsonl": "\n".join(map(json.dumps, records))}
    found = fsmol.measurements(write_files(tmp_path, files)).activity
    np.testing.assert_allclose(found, 9 - np.log10(values) if nanomolar else np.nan)


@pytest.mark.slow
def test_real_fsmol_assays_keep_to_their_folds(real_data, tmp_path):
    """A part of the file, since fingerprints for all take minutes."""
    header, *lines = gzip.decompress(real_data("fsmol/activities.csv.gz").read_bytes()).splitlines()
    kept = [line for line in lines if line.split(b",")[0].endswith(b"1")][::4]
    fold_of = dict(line.decode().split(",")[:2] for line in kept)
    folder = write_files(tmp_path, {"activities.csv": b"\n".join([header, *kept])})
    built = benchmark_of(fsmol_experiment, f"--data_dir={folder}", "--shots=4", "--least_queries=4")
    assays = fsmol.load(folder, 8)
    for sampler, fold in (
        (built.train, "train"),
        (built.validation, "valid"),
        (built.test, "test"),
    ):
        rows = np.asarray(sampler.members.rows)
        assert {fold_of[name] for name in assays.assays[rows]} == {fold}
    dropped = ("without_potency", "bounds_or_inexact", "unparsed_smiles", "repeats_merged")
    assert all(0 < assays.counts[name] < len(kept) / 3 for name in dropped)


def test_the_publishers_list_decides_which_assays_count_and_in_which_fold(tmp_path):
    table = "assay_id,fold,smiles,relation,pactivity,active\nA,train,CO,=,7,1\nB,train,CN,=,5,0\n"
    files = {"activities.csv": table, "fsmol-0.1.json": '{"train": [], "test": ["B"]}'}
    found = fsmol.measurements(write_files(tmp_path, files))
    assert found[["assay", "fold", "active"]].to_numpy().tolist() == [["B", 2, 0]]


def test_the_protocol_stratifies_and_scores_the_gain_in_average_precision():
    rows = pd.DataFrame({"assay": "A", "smiles": SMILES, "active": np.arange(20) < 5})
    drawn = fsmol_protocol.episodes(rows, shots=8, draws=3)
    support, query = drawn[drawn.support], drawn[~drawn.support]
    assert (
        support.groupby("episode").active.agg(["size", "sum"]).to_numpy().tolist() == [[8, 2]] * 3
    )
    assert fsmol_protocol.delta_auprc(query, query.active * 1.0).tolist() == [1 - 3 / 12]
    assert fsmol_protocol.delta_auprc(query, np.zeros(36)).tolist() == [0]
