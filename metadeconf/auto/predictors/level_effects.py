"""Estimates the effect of each level of a grouping, shrunk toward 0 as in a mixed model.

The latent labels are a linear function of the numeric inputs, plus an effect of the task and one of
each grouping's level. Rows of one task and one level share their errors, so the unit of evidence is
such a pair. That serves crossed groupings, such as films, and nested ones, such as states, alike.
"""

from collections.abc import Sequence

import numpy as np

from metadeconf.auto.dataset.groupings import Pairs

# The passes of backfitting, which estimates each grouping from the residuals of the others. The
# count is a rule of thumb.
_PASSES = 3
# The grid on which the variance of the levels' effects is found by maximum likelihood. Labels have
# unit variance, so it runs from a negligible effect to a dominant one.
_VARIANCES = np.geomspace(1e-4, 4, 30)
# This share of the training tasks' levels is hidden, so that training meets unknown levels too. It
# is a rule of thumb.
_HIDDEN_SHARE = 0.1


def effect_tables(
    groupings: Sequence[Pairs], x: np.ndarray, y: np.ndarray, owners: np.ndarray
) -> list[np.ndarray]:
    """Returns for each grouping a table with a row for each code, from 0 for an unknown level.

    `owners` has each training row's task, and -1 for other rows. `y` is `[rows, outputs]`, with
    NaN for a missing label. A table has each output's effect, and then the share of the effects'
    variance that is still unknown. A pair's row leaves out that pair's own task.
    """
    tables, training = _estimates(groupings, x, y, owners), np.unique(owners[owners >= 0])
    return [_as_inputs(*estimated, training) for estimated in zip(groupings, tables, strict=True)]


def effect_variances(
    groupings: Sequence[Pairs], x: np.ndarray, y: np.ndarray, owners: np.ndarray
) -> list[np.ndarray]:
    """Returns for each grouping the variance of its levels' effects on each output."""
    return [np.square(table[0, 2]) for table in _estimates(groupings, x, y, owners)]


def _estimates(
    groupings: Sequence[Pairs], x: np.ndarray, y: np.ndarray, owners: np.ndarray
) -> list[np.ndarray]:
    """Fits all groupings by backfitting, and returns a table `[codes, 3, outputs]` for each."""
    columns: list[list[np.ndarray]] = [[] for _ in groupings]
    for labels in y.T:
        rows = np.flatnonzero((owners >= 0) & ~np.isnan(labels))
        design, tasks = np.column_stack([x[rows], np.ones(len(rows))]), owners[rows]
        gram = design.T @ design + np.eye(design.shape[1])
        effects, tables = np.zeros((len(groupings), len(rows))), {}
        for _ in range(_PASSES):
            for place, pairs in enumerate(groupings):
                slopes = np.linalg.solve(gram, design.T @ (labels[rows] - effects.sum(0)))
                residuals = labels[rows] - design @ slopes - effects.sum(0)
                tables[place] = _table(pairs, rows, tasks, residuals, effects[place])
                effects[place] = tables[place][pairs.codes[rows], 0]
        for place, table in tables.items():
            columns[place].append(table)
    return [np.stack(by_output, axis=-1) for by_output in columns]


def _table(
    pairs: Pairs, rows: np.ndarray, tasks: np.ndarray, residuals: np.ndarray, earlier: np.ndarray
) -> np.ndarray:
    """Estimates one grouping's effects on one output, and returns them as `[codes, 3]`.

    The columns are the effect's posterior mean, its posterior variance as a share of the prior's,
    and the prior's standard deviation. The `residuals` already have this grouping's `earlier`
    effects subtracted.
    """
    task_count, of_rows = pairs.tasks.max() + 1, pairs.of_rows[rows]
    task_sizes, task_sums = (np.bincount(tasks, part, task_count) for part in (None, residuals))
    task_means = task_sums / np.maximum(task_sizes, 1)
    degrees_of_freedom = max(len(rows) - np.count_nonzero(task_sizes), 1)
    noise = np.square(residuals - task_means[tasks]).sum() / degrees_of_freedom + 1e-6
    between = max(np.square(residuals).sum() / max(len(rows), 1) - noise, 1e-6)

    # A task's own effect is estimated from its rows of other levels.
    sizes, sums, earlier_sums = (
        np.bincount(of_rows, part, len(pairs.tasks)) for part in (None, residuals, earlier)
    )
    others = task_sizes[pairs.tasks] - sizes + noise / between
    means = (sums + earlier_sums) / np.maximum(sizes, 1) - (task_sums[pairs.tasks] - sums) / others
    precisions = (sizes > 0) * (pairs.levels > 0) / (noise / np.maximum(sizes, 1) + noise / others)

    totals, weighted_sums = (
        np.bincount(pairs.levels, part, pairs.count + 1)
        for part in (precisions, precisions * means)
    )
    gains = 1 + _VARIANCES[:, None] * totals
    log_likelihoods = (_VARIANCES[:, None] * weighted_sums**2 / gains - np.log(gains)).sum(1)
    variance = _VARIANCES[log_likelihoods.argmax()]
    totals = np.r_[totals, totals[pairs.levels] - precisions]
    weighted_sums = np.r_[weighted_sums, weighted_sums[pairs.levels] - precisions * means]
    unknown = 1 / (1 + variance * totals)
    return np.column_stack(
        [variance * weighted_sums * unknown, unknown, np.full(len(weighted_sums), variance**0.5)]
    )


def _as_inputs(pairs: Pairs, tables: np.ndarray, training: np.ndarray) -> np.ndarray:
    """Scales a grouping's estimates `[codes, 3, outputs]` into a table of model inputs.

    A random few of the `training` tasks' pairs get the row of an unknown level.
    """
    # Effects that hardly differ from 0 stay small, so that they are not mistaken for a signal.
    effects = tables[:, 0] / np.maximum(tables[:, 2], 0.1)
    table = np.column_stack([effects, 2 * tables[:, 1].mean(1) - 1]).astype(np.float32)
    draws = np.random.default_rng(0).random(len(pairs.tasks))
    hidden = np.flatnonzero(np.isin(pairs.tasks, training) & (draws < _HIDDEN_SHARE))
    table[1 + pairs.count + hidden] = table[0]
    return table
