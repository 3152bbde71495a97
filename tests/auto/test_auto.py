"""`fit`, `audit` and `predict`, as a user runs them."""

import json
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import quick_fits
from PIL import Image
from shortcut_table import ANSWERS, KNOWN, MARKUP, QUERY, SUPPORT, TABLE

import metadeconf as md
from metadeconf import auto
from metadeconf.auto.predictors import recipes
from metadeconf.cli import main

OPTIONS = {"task": "task", "target": "y", "method": "gp+swap", "steps": 300}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::metadeconf.auto.DataWarning"),
]


# The fit that the tests share leaves nothing out. Fits that are compared with it need its sizes.
WHOLE = {"references": True, "audit": True, "plots": True}


@pytest.fixture(scope="module")
@quick_fits(**WHOLE)
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    KNOWN.to_csv(folder / "known.csv", index=False)
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    main(["fit", str(folder / "known.csv"), f"--workdir={folder / 'run'}", *flags])
    return folder / "run"


def test_predictions_keep_the_query_and_are_in_its_units(fitted):
    predictions = auto.predict(fitted, support=SUPPORT, query=QUERY)
    pd.testing.assert_frame_equal(predictions.iloc[:, :-3], QUERY)
    assert np.square(predictions.prediction - ANSWERS.y).mean() < 0.2 * ANSWERS.y.var()
    assert (
        0.8 < ANSWERS.y.between(predictions.prediction_low, predictions.prediction_high).mean() < 1
    )


def test_a_prediction_depends_on_its_own_task_and_row_alone(fitted):
    uneven = pd.concat([SUPPORT[:3], SUPPORT[10:], *[SUPPORT[-10:]] * 9])
    together = auto.predict(fitted, support=uneven, query=ANSWERS.assign(y=0)).prediction
    row = QUERY[QUERY.task == SUPPORT.task.iloc[0]][:1]
    alone = auto.predict(fitted, support=SUPPORT[:3], query=row.drop(columns="task")).prediction
    np.testing.assert_allclose(alone, together[row.index], atol=0.05)


def test_a_task_without_support_rows_is_predicted_with_a_warning(fitted):
    with pytest.warns(auto.DataWarning, match="1 task with no support rows.*t00060"):
        predictions = auto.predict(fitted, support=SUPPORT[10:], query=QUERY)
    assert predictions.prediction.between(4000, 6000).all()


@quick_fits(**WHOLE)
def test_the_results_are_of_held_out_tasks_and_a_rerun_repeats_them(fitted):
    results = auto.fit(fitted.parent / "known.csv", workdir=fitted, **OPTIONS)
    assert sorted(name for names in results.splits.values() for name in names) == sorted(
        set(KNOWN.task)
    )
    assert results.test.tasks == len(results.splits["test"]) == 12
    assert [candidate["method"] for candidate in results.candidates] == [
        "gp+swap",
        "mean",
        "support",
        "trees",
        "trees+drop",
        "pooled+drop",
        "mixed",
        "mixed+drop",
    ]
    assert not any(candidate["cut_short"] for candidate in results.candidates[:3])
    assert results.coverage.mean == pytest.approx(0.95, abs=0.05)
    # The mean of 10 rows misses by the variance within a task, and a tenth more.
    within = KNOWN[KNOWN.task.isin(results.splits["test"])].groupby("task").y.var().mean()
    assert results.candidates[1]["test"]["mean"] == pytest.approx(1.1 * within, rel=0.05)
    with pytest.raises(md.InputError, match="other data"):
        auto.fit(KNOWN[1:], workdir=fitted, **OPTIONS)
    with pytest.raises(md.InputError, match="steps was 300"):
        auto.fit(KNOWN, workdir=fitted, **OPTIONS | {"steps": 5})


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "results.json").unlink(), "holds no finished fit"),
        (lambda run: flip_a_bit(run / "results.json"), r"results\.json is damaged"),
        (lambda run: shutil.rmtree(run / "model"), "has lost its model.*same metadeconf fit again"),
        (
            lambda run: flip_a_bit(run / "model/weights.npz"),
            "is damaged.*same metadeconf fit again",
        ),
    ],
)
@quick_fits(references=True)
def test_a_damaged_fit_is_refused_and_the_same_command_mends_it(fitted, tmp_path, damage, message):
    copy = shutil.copytree(fitted, tmp_path / "run")
    damage(copy)
    # As if training had been interrupted, or a kept stage had been damaged too.
    flip_a_bit(copy / "candidates/normal/gp+swap/1/3/weights.npz")
    with pytest.raises(md.InputError, match=message):
        auto.predict(copy, support=SUPPORT, query=QUERY)
    auto.fit(fitted.parent / "known.csv", workdir=copy, **OPTIONS)
    assert (copy / "model/weights.npz").read_bytes() == (fitted / "model/weights.npz").read_bytes()
    kept = "candidates/normal/gp+swap/0/1/model.json"
    assert (copy / kept).stat().st_mtime_ns == (fitted / kept).stat().st_mtime_ns


def test_without_its_source_a_fit_predicts_but_overwrites_nothing(fitted, tmp_path):
    copy = shutil.copytree(fitted, tmp_path / "run", ignore=shutil.ignore_patterns("candidates"))
    (copy / "source.json").write_text("")
    auto.predict(copy, support=SUPPORT, query=QUERY, out=tmp_path / "out.csv")
    with pytest.raises(md.InputError, match=r"source\.json is damaged"):
        auto.predict(copy, support=SUPPORT, query=QUERY, out=tmp_path / "out.csv")


@quick_fits(**WHOLE)
def test_a_fit_without_a_folder_is_the_same_and_can_be_saved(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = auto.fit(KNOWN, **OPTIONS)
    assert list(tmp_path.iterdir()) == []
    stored = auto.load(fitted)
    assert (results.test, str(results.audit())) == (stored.test, str(stored.audit()))
    results.save("saved")
    expected = auto.predict(fitted, support=SUPPORT, query=QUERY)
    for other in (results, auto.load("saved"), pickle.loads(pickle.dumps(results))):
        pd.testing.assert_frame_equal(other.predict(support=SUPPORT, query=QUERY), expected)
    with pytest.raises(md.InputError, match="in use"):
        results.save("saved")


@quick_fits(references=True)
def test_test_tasks_shape_the_stored_model_and_no_choice(fitted):
    usual = auto.load(fitted)
    held_out = KNOWN.task.isin(usual.splits["test"])
    shifted = KNOWN.assign(y=KNOWN.y + 1000 * held_out)
    changed = auto.fit(shifted, **OPTIONS)
    for first, second in zip(usual.candidates, changed.candidates, strict=True):
        assert first["validation"] == second["validation"]
    linear = auto.fit(shifted, task="task", target="y", method="mixed+drop")
    unadapted = linear.predict(support=SUPPORT[:0], query=QUERY).prediction
    assert unadapted.mean() == pytest.approx(shifted.y.mean(), abs=10)


def test_the_audit_names_the_columns_and_keeps_their_text_as_text(fitted, capsys):
    main(["audit", str(fitted)])
    stored = json.loads((fitted / "audit.json").read_text())
    assert stored["verdict"] == auto.load(fitted).audit().verdict
    assert MARKUP in [column["column"] for column in stored["columns"]]
    assert f"Verdict: {stored['verdict']}" in capsys.readouterr().out
    page = (fitted / "report.html").read_text("utf-8")
    assert "&lt;script&gt;$x_" in page
    assert "<script" not in page
    assert page.count("src=") == page.count('src="data:image/png') == 10


@quick_fits()
def test_a_named_method_that_diverges_gets_advice_that_fit_can_follow(tmp_path, monkeypatch):
    monkeypatch.setitem(recipes._OUTER, "rate", 1e30)
    with pytest.raises(md.DivergenceError, match=r"^gp\+swap diverged.*another --method"):
        auto.fit(KNOWN, workdir=tmp_path, **OPTIONS)


def test_no_input_is_overwritten(fitted, tmp_path):
    QUERY.to_csv(tmp_path / "query.csv")
    for out in (tmp_path / "query.csv", fitted.parent / "known.csv"):
        with pytest.raises(md.InputError, match="would overwrite the input"):
            auto.predict(fitted, support=SUPPORT, query=tmp_path / "query.csv", out=out)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(md.InputError, match=r"report\.html, which would be overwritten"):
        auto.fit(KNOWN, workdir=tmp_path, **OPTIONS)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (QUERY.drop(columns="x1"), "lacks the input columns 'x1'"),
        (QUERY.drop(columns="task"), "several tasks"),
        (QUERY.assign(prediction=1), "already has 'prediction'"),
        (QUERY[:0], "no rows"),
    ],
)
def test_an_unusable_query_gets_its_cause(fitted, query, message):
    with pytest.raises(md.InputError, match=message):
        auto.predict(fitted, support=SUPPORT, query=query)


def test_a_moved_work_directory_predicts_in_a_new_process(fitted, tmp_path):
    shutil.copytree(fitted, tmp_path / "moved", ignore=shutil.ignore_patterns("candidates"))
    SUPPORT.to_csv(tmp_path / "s.csv", sep=";", decimal=",", index=False)
    QUERY.to_parquet(tmp_path / "q.parquet")
    command = "-m metadeconf predict moved --support=s.csv --query=q.parquet --out=p.tsv"
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path, check=True)
    expected = auto.predict(fitted, support=SUPPORT, query=QUERY).prediction
    np.testing.assert_allclose(pd.read_table(tmp_path / "p.tsv").prediction, expected, atol=0.05)


@pytest.mark.parametrize("method", ["protonet", "gp+bins"])
def test_a_method_that_cannot_work_leaves_the_folder_free(tmp_path, method):
    with pytest.raises(md.InputError):
        auto.fit(KNOWN, workdir=tmp_path, task="task", target="y", method=method)
    assert list(tmp_path.iterdir()) == []


@quick_fits()
def test_classes_keep_their_names_and_types(tmp_path):
    table = TABLE.assign(y=np.where(TABLE.y > 5000, 30, -1))
    auto.fit(table[:3000], workdir=tmp_path, task="task", target="y", method="trees")
    predictions = auto.predict(tmp_path, support=table.loc[SUPPORT.index], query=QUERY)
    assert (predictions.prediction == table.y[QUERY.index]).mean() > 0.7
    np.testing.assert_allclose(predictions["probability_30"] + predictions["probability_-1"], 1)
    with pytest.raises(md.InputError, match="'maybe': the model was fitted on the classes"):
        auto.predict(tmp_path, support=SUPPORT.assign(y="maybe"), query=QUERY)


@quick_fits()
def test_molecules_are_read_and_one_that_does_not_parse_is_not_predicted(tmp_path):
    smiles = [f"{'C' * carbons}{end}" for end in ("O", "N") for carbons in range(1, 9)]
    table = pd.DataFrame(
        [(task, text) for task in range(10) for text in smiles], columns=["t", "s"]
    )
    table["y"] = table.s.str.endswith("O") * (table.t + 0.5)
    auto.fit(table, workdir=tmp_path, task="t", target="y", smiles="s", method="support")
    query = pd.DataFrame({"s": ["OCCCC", "C(", "NCCCC"]})
    with pytest.warns(auto.DataWarning, match="1 row whose SMILES"):
        predictions = auto.predict(tmp_path, support=table[-16::2], query=query)
    np.testing.assert_allclose(predictions.prediction, [9.5, np.nan, 0], atol=2)


@quick_fits(references=True)
def test_embeddings_of_new_classes_in_any_number(tmp_path):
    random = np.random.default_rng(0)
    centres = 3 * random.normal(size=(27, 8))

    def saved(name, classes):
        x = centres[classes] + random.normal(size=(len(classes), 8))
        np.savez(tmp_path / name, x=x, label=[f"kind {number}" for number in classes])
        return tmp_path / f"{name}.npz"

    pool = saved("pool", np.arange(200) % 20)
    auto.fit(pool, workdir=tmp_path / "run", target="label", method="protonet", steps=5)
    for count in (2, 7):
        support, query = (saved(name, 20 + np.arange(35) % count) for name in "sq")
        predictions = auto.predict(tmp_path / "run", support=support, query=query)
        assert (predictions.prediction == predictions.label).mean() > 0.85
        assert predictions.filter(like="probability_").shape[1] == count


@quick_fits()
def test_folders_of_images_with_the_papers_method(tmp_path, monkeypatch):
    monkeypatch.setattr("metadeconf.auto.predictors.network_training._CLASSIFIER_STEPS", 3)
    random = np.random.default_rng(0)
    patterns = random.integers(0, 200, (10, 4, 4, 3))
    for folder, classes in (("pool", range(8)), ("support", (8, 9)), ("query", (8, 9))):
        for number in classes:
            (place := tmp_path / folder / f"kind {number}").mkdir(parents=True)
            for copy in range(6):
                pixels = patterns[number] + random.integers(0, 30, (4, 4, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(place / f"{copy}.png")
    run = tmp_path / "run"
    auto.fit(tmp_path / "pool", workdir=run, method="paper", steps=5, image_size=16, encoder="none")
    predictions = auto.predict(run, support=tmp_path / "support", query=tmp_path / "query")
    assert (predictions.prediction == predictions["class"]).mean() > 0.9
    with pytest.raises(md.InputError, match="fit with --ways=8"):
        auto.predict(run, support=tmp_path / "pool", query=tmp_path / "query")


@quick_fits(references=True, audit=True, refit=False)
def test_with_no_time_the_needed_methods_are_cut_short_and_the_rest_are_named():
    results = auto.fit(KNOWN, task="task", target="y", steps=100, minutes=1e-9)
    learners = {
        candidate["method"]: candidate
        for candidate in results.candidates[1:]
        if not candidate["reference"]
    }
    assert learners.keys() == {"prior+noise+shrink", "prior+noise+drop", "maml", "paper"}
    assert all(
        (candidate["steps"], candidate["cut_short"]) == (1, True) for candidate in learners.values()
    )
    assert re.search(r"stacked\+\S+: not tried, for lack of time", str(results))
