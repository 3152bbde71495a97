"""Plans the cures that change a method's data, and not its model.

A cure is a word after a + in a method's name, most often a remedy for task memorization. Several
act on idle columns, which identify a task but say nothing about its labels.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.base import dense_labels
from metadeconf.auto.predictors.level_effects import effect_tables
from metadeconf.auto.predictors.preparation import Inputs
from metadeconf.gp.arrays import namespace
from metadeconf.gp.likelihoods import Likelihood

# The names of these cures. `recipes` has those that act on a network.
PREPARATIONS = ("shrink", "drop", "center", "center_inputs", "undated", "ordered", "cold")
# With `shrink`, an idle column keeps its true values in this share of the training episodes. Its
# fitted effect is then about this share of what it would be. This and the limits below are rules of
# thumb.
_UNSWAPPED_SHARE = 0.4
# Up to this many dropped inputs stay as zeros, so that the method shares its compiled programs.
_FEW_INPUTS = 32
# The effects of a grouping are estimated for at most this many classes, beside this many inputs.
_MOST_OUTPUTS, _MOST_EXPLAINERS = 10, 100


def inputs_for(
    cures: Collection[str], dataset: Dataset, among: np.ndarray, likelihood: Likelihood | None
) -> Inputs:
    """Returns the `Inputs` for a predictor with these cures that trains on the tasks `among`."""
    schema, identity = dataset.schema, dataset.identity
    # An input that training never sees would meet weights that are still random.
    factors = schema.varies(dataset.stored[dataset.tasks.rows_in(among)]).astype(np.float32)
    factors[schema.absolute_times if "undated" in cures else []] = 0
    if likelihood and likelihood.variance_power >= 1:
        # Where effects multiply, a long-tailed input would act exponentially. Its logarithm stays.
        factors[
            [schema.places[column.name][0] for column in schema.numbers if column.logarithm]
        ] = 0
    shifting = schema.inputs_of(identity.shifting(schema) if "center_inputs" in cures else [])
    factors[shifting] /= np.take(identity.input_spreads, shifting)
    dropped = schema.inputs_of(left_out(cures, dataset))
    factors[dropped] = 0
    kept = np.arange(len(factors), dtype=np.int32)
    if _FEW_INPUTS < len(dropped) < len(kept):
        kept = np.setdiff1d(kept, dropped)
    centred = np.isin(kept, shifting).astype(np.float32)
    relative = np.maximum(centred, np.isin(kept, schema.relative_times))
    effects = dataset.shared(
        ("effects", among.tobytes(), likelihood),
        lambda: of_groupings(effect_tables, dataset, among, likelihood),
    )
    levels = tuple(1 + pairs.count for pairs in dataset.pairs)
    return Inputs(kept, factors[kept], centred, relative, effects, schema.row_shape[0], levels)


def left_out(cures: Collection[str], dataset: Dataset) -> list[str]:
    """Returns the names of the idle columns that these cures drop.

    `drop` drops all of them. `shrink` drops only categories that no two tasks share, since no new
    task can have them.
    """
    idle = dataset.identity.idle(dataset.schema)
    if "drop" in cures or "shrink" not in cures:
        return idle * ("drop" in cures)
    categories = [column.name for column in dataset.schema.categories]
    return [name for name in idle if name in categories and _names_tasks(name, dataset)]


def shrunken_columns(cures: Collection[str], dataset: Dataset) -> np.ndarray | None:
    """Returns the `firsts` of `shrunk`, or None if the cures have neither `shrink` nor `drop`.

    An input that `shrink` acts on has the index of its column's first input, and any other has -1.
    """
    if "shrink" not in cures and "drop" not in cures:  # Those two share a compiled program.
        return None
    schema = dataset.schema
    firsts = np.full(schema.row_shape[0] + len(dataset.pairs) + bool(schema.known), -1, np.int32)
    for name in dataset.identity.idle(schema) if "shrink" in cures else ():
        firsts[schema.places[name]] = schema.places[name].start
    return firsts


def shrunk(episodes: Episodes, firsts: Any, draws: Any) -> Episodes:
    """Applies `shrink`: in most training episodes, an idle column gets another task's values.

    A model then learns a fraction of the column's effect, and cannot recognise a task by it.
    `firsts` comes from `shrunken_columns`, and `draws` has a uniform random number for each task
    and input.
    """
    xp = namespace(episodes.query.x)
    swapped = ((firsts >= 0) & (draws[:, firsts] > _UNSWAPPED_SHARE))[:, None]
    return Episodes._make(
        rows._replace(x=xp.where(swapped, xp.roll(rows.x, len(rows.x) // 2, axis=0), rows.x))
        for rows in episodes
    )


def _names_tasks(name: str, dataset: Dataset) -> bool:
    """Tells whether each category of a column occurs in only one task."""
    codes, owners = dataset.stored[:, dataset.schema.stored_places(name)[0]], dataset.tasks.owners
    pairs = np.unique(np.column_stack([codes, owners])[(codes >= 0) & (owners >= 0)], axis=0)
    return len(np.unique(pairs[:, 0])) == len(pairs)


def of_groupings(
    estimate: Callable[..., list[np.ndarray]],
    dataset: Dataset,
    among: np.ndarray,
    likelihood: Likelihood | None,
) -> list[np.ndarray]:
    """Applies a function of `level_effects` to the latent labels of the tasks `among`."""
    if not dataset.pairs:
        return []
    schema, tasks = dataset.schema, dataset.tasks
    (target, *_), y = tasks.targets, tasks.answers.y
    if likelihood:
        y = likelihood.link(target.on_scale(y)[:, None] if target.values else y)
    else:
        y = 2 * dense_labels(y, tasks.ways)[:, tasks.ways == 2 :][:, :_MOST_OUTPUTS]
    places = schema.inputs_of(
        [column.name for column in schema.times] + [column.name for column in schema.numbers]
    )
    x = np.nan_to_num(dataset.stored[:, places[:_MOST_EXPLAINERS]]).astype(float)
    return estimate(dataset.pairs, x, y, np.where(tasks.rows_in(among), tasks.owners, -1))
