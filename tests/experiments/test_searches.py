import json

import numpy as np
import pandas as pd
import pytest
from search_table import PAST

from experiments.datasets.searches import Searches, regrets, search_tables
from experiments.searches import command as searches
from experiments.searches.policies import POLICIES


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tables.json").write_text(json.dumps({"peaks": {"task": "task", "target": "y"}}))
    PAST.assign(fold=PAST.index // 98 % 3).to_csv(tmp_path / "peaks.csv.gz", index=False)
    return tmp_path


def test_regret_is_the_best_less_the_best_found_in_percent_of_the_range():
    assert regrets(pd.Series([2, 4, 10, 6]), [1, 0, 3, 2]) == [75, 75, 50, 0]


def test_every_task_is_new_once_and_validation_leaves_out_the_first_fold(folder):
    folds, inner = (search_tables(folder, split)["peaks"] for split in ("test", "validation"))
    assert sorted(pd.concat(fold.new for fold in folds).index) == list(PAST.index)
    assert not any(set(fold.new.task) & set(fold.known.task) for fold in folds + inner)
    assert set(pd.concat(fold.new for fold in inner).task) == set(folds[0].known.task)


def test_the_portfolio_covers_both_kinds_where_the_best_on_average_does_not():
    known = pd.DataFrame({"task": np.repeat([*"abc"], 4), "x": np.tile(np.arange(4), 3)})
    table = Searches("task", "y", known.assign(y=[9, 8, 1, 0, 9, 8, 1, 0, 1, 2, 0, 9]), known)
    picks = {
        name: POLICIES[name](table, known[:4], 2, None) for name in ("best on average", "portfolio")
    }
    assert picks == {"best on average": [0, 1], "portfolio": [0, 3]}


def test_transfer_and_a_process_beat_random_choice_until_the_labels_are_reversed(folder):
    table = search_tables(folder, "test")["peaks"][0]

    def regret(name, table):
        return np.mean(
            list(searches.policy_regrets(POLICIES[name], table, 15, 3, slice(None)).values())
        )

    assert regret("portfolio", table) < regret(searches.COLD, table) < regret("random", table)
    assert regret("best on average", table.reversed()) > regret("random", table.reversed())


def test_a_peer_is_compared_only_on_the_tasks_that_it_ran():
    scores = pd.DataFrame({"suggest": [1, 3, 50], searches.WITH_TRANSFER: [4, 4, np.nan]})
    assert "Over BayBE with transfer: 0.50" in searches.summary({"table": scores})
