"""The comparison of treatments of bounded measurements."""

import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from experiments.censored_assays import command as censored_assays
from metadeconf.base.errors import InputError


def measurements(assays=9, compounds=12, seed=0):
    """Labels and predictions are whole numbers, so that both have many ties."""
    random, size = np.random.default_rng(seed), assays * compounds
    return pd.DataFrame(
        {
            "assay": np.repeat([f"A{number}" for number in range(assays)], compounds),
            "smiles": np.tile(["C" * (length + 1) for length in range(compounds)], assays),
            "relation": random.choice(["=", "=", "<", ">"], size),
            "activity": random.integers(4, 8, size).astype(float),
        }
    )


def with_predictions(rows, seed):
    random = np.random.default_rng(seed)
    return rows.assign(
        prediction=random.integers(4, 8, len(rows)), log_score=random.normal(size=len(rows))
    )


def concordance_by_loop(rows):
    def possible(row):
        ranges = {"<": (-np.inf, row.activity - 1e-6), ">": (row.activity + 1e-6, np.inf)}
        return ranges.get(row.relation, (row.activity, row.activity))

    credits = []
    for lower, higher in itertools.permutations(rows.itertuples(), 2):
        if possible(lower)[1] < possible(higher)[0]:
            tied = lower.prediction == higher.prediction
            credits.append(0.5 if tied else lower.prediction < higher.prediction)
    return np.mean(credits)


@pytest.mark.parametrize("seed", range(5))
def test_concordance_matches_a_loop_over_pairs(seed):
    rows = with_predictions(measurements(1, 30, seed), seed + 10)
    assert censored_assays.concordance(rows) == pytest.approx(concordance_by_loop(rows))


def test_an_assay_of_upper_bounds_has_a_log_score_but_no_concordance():
    rows = with_predictions(measurements(3), 1)
    rows.loc[rows.assay == "A1", "relation"] = "<"
    scores = censored_assays.assay_scores(rows)
    assert (len(scores["log score"]), len(scores["concordance"])) == (3, 2)


def test_relations_flip_from_concentration_to_activity():
    relations = ["=", ">", ">=", "<", "<=", "~", "", ">"]
    rows = measurements(1, 8).assign(relation=relations, activity=[5] * 7 + [np.nan])
    assert "".join(censored_assays.with_activity_relations(rows).relation) == "=<<>>"


def test_only_assays_with_bounds_are_drawn():
    rows = measurements(6, 100)
    rows.loc[rows.assay < "A3", "relation"] = "="
    assert set(censored_assays.sampled(rows, 10).assay) == {"A3", "A4", "A5"}
    assert censored_assays.sampled(rows, 2).assay.value_counts().tolist() == [64, 64]


def test_repeats_and_unparsed_molecules_are_left_out():
    pytest.importorskip("rdkit", reason="needs the drug extra")
    rows = measurements(2, 3).assign(smiles=["CCO", "OCC", "?", "OCC", "CCN", "CCN"])
    assert censored_assays.one_for_each_compound(rows).index.tolist() == [0, 3, 4]


def test_the_split_holds_out_whole_assays():
    rows = measurements()
    train, support, query = censored_assays.split_assays(rows, shots=5)
    assert not set(train.assay) & set(support.assay)
    assert support.assay.value_counts().tolist() == [5] * 3
    assert query.assay.value_counts().tolist() == [7] * 3
    pd.testing.assert_frame_equal(pd.concat([train, support, query]).sort_index(), rows)
    with pytest.raises(InputError, match="lower --shots"):
        censored_assays.split_assays(rows, shots=11)


@pytest.mark.parametrize("treatment", censored_assays.TREATMENTS)
def test_a_treatment_changes_training_and_support_rows_but_not_the_query(treatment, tmp_path):
    split = censored_assays.split_assays(measurements(), shots=5)
    predictions = with_predictions(split.query, 1).reset_index(drop=True)
    with mock.patch.object(censored_assays.auto, "fit") as fit:
        results = fit.return_value
        results.predict.return_value, results.log_score.return_value = (
            predictions,
            predictions.log_score,
        )
        for _ in range(2):
            stored = censored_assays.predicted(split, treatment, "prior", 5, tmp_path)
            pd.testing.assert_frame_equal(stored, predictions)
    fit.assert_called_once()
    assert fit.call_args.kwargs["bound"] == ("relation" if treatment == "censored" else None)
    asked, scored = results.predict.call_args.kwargs, results.log_score.call_args.kwargs
    given = [fit.call_args.args[0], asked["support"], scored["support"]]
    for rows, whole in zip(given, [split.train, split.support, split.support], strict=True):
        kept = [row for row in whole.itertuples() if treatment != "left_out" or row.relation == "="]
        assert rows.index.tolist() == [row.Index for row in kept]
        assert ("relation" in rows) == (treatment == "censored")
    assert list(asked["query"]) == ["assay", "smiles"]
    pd.testing.assert_frame_equal(scored["query"], split.query)


@pytest.mark.parametrize(
    ("name", "score"),
    [("log score", lambda rows: rows.log_score.mean()), ("concordance", concordance_by_loop)],
)
def test_leads_are_paired_over_assays(name, score):
    rows = measurements()
    predictions = {"censored": with_predictions(rows, 1), "exact": with_predictions(rows, 2)}
    censored, exact = (
        [score(part[part.assay == assay]) for assay in rows.assay.unique()]
        for part in predictions.values()
    )
    low, high = stats.ttest_rel(censored, exact).confidence_interval()
    lead = censored_assays.summary(predictions).loc["exact", f"censored's lead in {name}"]
    assert lead == f"{(low + high) / 2:.4f} ± {(high - low) / 2:.4f}"
