"""The effects of further groupings, against the truth and a mixed model's own equations."""

import numpy as np
import pandas as pd
import pytest
from helpers import dataset_of

from metadeconf.auto.predictors.methods import Method
from metadeconf.gp.likelihoods import Normal


def films(viewers=300, count=600, seed=0):
    """Each viewer rates 12 films. A fifth of the films are far more popular than the others."""
    random, task = np.random.default_rng(seed), np.arange(viewers).repeat(12)
    popularity = np.where(np.arange(count) % 5, 1, 8)
    film = random.choice(count, len(task), p=popularity / popularity.sum())
    effects, x = random.normal(size=count), random.normal(size=len(task))
    y = effects[film] + random.normal(size=viewers)[task] + x + random.normal(0, 0.5, len(task))
    return pd.DataFrame(
        {"task": task, "film": [f"f{number}" for number in film], "x": x, "y": y}
    ), effects


def effects_of(dataset):
    every = np.ones(len(dataset.tasks.names), bool)
    return Method("mixed", likelihood=Normal()).training_set(dataset, every, 0).preparation.inputs


def test_the_effects_are_about_those_of_the_mixed_model_equations():
    table, _ = films()
    dataset = dataset_of(table)
    dummies = pd.get_dummies(table.film).astype(float)
    design = np.hstack([dummies, np.eye(300)[table.task], table[["x"]]])
    solved = np.linalg.solve(design.T @ design + 0.25 * np.eye(design.shape[1]), design.T @ table.y)
    expected = pd.Series(solved[: dummies.shape[1]], dummies.columns)[
        dataset.schema.groupings[0].levels
    ]
    assert len(expected) > 256
    assert np.corrcoef(effects_of(dataset).for_new_tasks().effects[0][1:, 0], expected)[0, 1] > 0.97


def test_no_stored_effect_rests_on_fewer_than_three_rows_or_on_one_task():
    table, _ = films()
    table.loc[:5, "film"] = "seen by one viewer"
    dataset = dataset_of(table)
    levels, by_film = dataset.schema.groupings[0].levels, table.groupby("film").task
    assert set(levels) == set(
        by_film.size()[(by_film.size() >= 3) & (by_film.nunique() >= 2)].index
    )
    assert len(effects_of(dataset).for_new_tasks().effects[0]) == 1 + len(levels)


def test_a_training_row_hardly_sees_its_own_label_in_its_levels_effect():
    table, _ = films()
    row = table.film.map(table.film.value_counts()).between(3, 4).idxmax()
    datasets = [
        dataset_of(table.assign(y=table.y + shift * (table.index == row))) for shift in (0, 3)
    ]
    first, second = (effects_of(dataset).effects[0] for dataset in datasets)
    pairs = datasets[0].pairs[0]
    pair, level = pairs.codes[row], pairs.levels[pairs.of_rows[row]]
    assert abs(second[pair, 0] - first[pair, 0]) < 0.1 * (second[level, 0] - first[level, 0])


def test_a_nested_grouping_counts_its_tasks_and_not_its_rows():
    table, _ = films()
    dataset = dataset_of(table.assign(film=[f"state {task % 40}" for task in table.task]))
    assert np.abs(effects_of(dataset).for_new_tasks().effects[0][:, 0]).max() < 2.5


@pytest.mark.parametrize("smooth", [False, True])
def test_whole_numbers_get_effects_only_if_they_behave_as_ids(smooth):
    table, effects = films()
    table["film"] = table.film.str[1:].astype(int)
    table["y"] += smooth * (3 * np.sin(table.film / 50) - effects[table.film])
    assert [column.name for column in dataset_of(table).schema.groupings] == ["film"] * (not smooth)
