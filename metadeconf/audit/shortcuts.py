"""Names the columns by which a model recognises its training tasks, by intervention.

Each column in turn is given another task's values. A model that recognises tasks by that column
then answers a training task as the other one, and its error rises. On new tasks the column's values
mean nothing to it, so there the exchange costs little. A column that truly matters costs both.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.audit.effects import Effect
from metadeconf.audit.measuring import Fold, Map, Measurements, Trial, errors_in

# These thresholds are conventions; see docs/audit.md.
# A column can tell tasks apart if this share of its variance lies between them.
LEAST_SHARE = 0.1
# More columns than this are exchanged in groups of neighbours, to bound the time.
_MOST_TRIALS = 24
# Exchanging a shortcut raises the error on training tasks by at least this share.
_LEAST_RISE = 0.01
# A shortcut matters on new tasks by at most this share of what it does on training tasks.
_MOST_CARRIED_OVER = 0.5


class Shortcut(NamedTuple):
    """The rise in error when some columns get their values from another task.

    Attributes:
        columns: The names of the columns that were exchanged together.
        seen, held_out: The rise on training tasks, and on held-out tasks.
    """

    columns: list[Any]
    seen: Effect
    held_out: Effect

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Shortcut":
        effects = (Effect.from_dict(stored[name]) for name in ("seen", "held_out"))
        return cls(stored["columns"], *effects)

    def to_dict(self) -> dict[str, Any]:
        effects = {"seen": self.seen._asdict(), "held_out": self.held_out._asdict()}
        return {"columns": self.columns} | effects

    @property
    def strength(self) -> float:
        """Returns how much more the columns matter on training tasks, as a log ratio."""
        return float(np.log1p(self.seen.value) - np.log1p(max(self.held_out.value, 0)))

    @property
    def matters(self) -> bool:
        """Tells whether the exchange raises the error on training tasks.

        Several columns may share one shortcut, so each needs a rise of only one standard error.
        """
        return self.seen.value >= max(_LEAST_RISE, self.seen.margin / 2)

    @property
    def carries_over(self) -> bool:
        """Tells whether the columns matter on held-out tasks too, as useful inputs do."""
        seen, held_out = np.log1p([self.seen.value, self.held_out.value])
        return bool(self.held_out.low > 0 or held_out > _MOST_CARRIED_OVER * seen)


def exchanged_columns(
    folds: Sequence[Fold],
    measured: Measurements,
    columns: Mapping[Any, int],
    condition: int,
    run: Map = map,
) -> list[Shortcut]:
    """Measures how the error rises when each column, or group of them, comes from another task.

    `columns` maps names to indices in the inputs. `condition` is `AFTER` or `BEFORE`.
    """
    names = list(columns)
    groups = np.array_split(np.arange(len(names)), min(len(names), _MOST_TRIALS)) if names else []
    sides = (
        ([fold.seen_by[0].score if fold.seen_by else None for fold in folds], measured.seen),
        ([fold.held_out_by for fold in folds], measured.held_out),
    )

    def exchange(group: np.ndarray) -> Shortcut:
        group_names, effects = [names[place] for place in group], []
        places = [columns[name] for name in group_names]
        for scorers, baseline in sides:
            errors = errors_in(folds, scorers, lambda fold: _with_donors(fold, condition, places))
            effects.append(measured.ratio(errors, baseline[condition, :, 1]))
        return Shortcut(group_names, *effects)

    return list(run(exchange, groups))


def shortcuts_among(exchanged: Sequence[Shortcut]) -> list[Shortcut]:
    """Keeps the columns that matter on training tasks alone, the strongest first."""
    kept = [shortcut for shortcut in exchanged if shortcut.matters and not shortcut.carries_over]
    if not any(shortcut.seen.low > 0 for shortcut in kept):
        return []
    return sorted(kept, key=lambda shortcut: -shortcut.strength)


def task_identifying_columns(x: np.ndarray, real: np.ndarray) -> list[int]:
    """Returns the columns of `x` `[tasks, rows, columns]` that can tell tasks apart."""
    values = np.ma.masked_invalid(np.where(real[..., None], x, np.nan).astype(float))
    means, sizes = values.mean(1), np.ma.masked_equal(values.count(1), 0)
    squares = np.square(values - means[:, None]).sum((0, 1))
    within = squares / np.maximum((sizes - 1).sum(0), 1)
    # The means of small tasks differ even if all tasks are alike.
    between = means.var(0) - within * (1 / sizes).mean(0)
    return np.flatnonzero(np.ma.filled(between > LEAST_SHARE * (between + within), False)).tolist()


def real_rows_of(rows: Any) -> np.ndarray:
    """Marks the rows that are not padding, `[tasks, rows]`."""
    import jax  # A stored report is read without it.

    shape = jax.tree.leaves(rows.x)[0].shape[:2]
    if rows.mask is None:
        return np.ones(shape, bool)
    return np.asarray(rows.mask, bool).reshape(*shape, -1).sum(-1) > 0


def _with_donors(fold: Fold, condition: int, places: Sequence[int]) -> Trial:
    """Returns a trial in which the columns at `places` hold the values of each episode's donor.

    Support and query rows are both changed. A donor with too few real rows repeats them.
    """

    def exchanged(rows: Any) -> Any:
        x, real = np.array(rows.x), real_rows_of(rows)[fold.donors]
        turns = np.arange(real.shape[1]) % np.maximum(real.sum(1, keepdims=True), 1)
        picks = np.take_along_axis(np.argsort(~real, axis=1, kind="stable"), turns, axis=1)
        # A donor without rows in this half has nothing to give.
        donated = x[..., places][fold.donors[:, None], picks]
        x[..., places] = np.where(real.any(1)[:, None, None], donated, x[..., places])
        return rows._replace(x=x)

    return fold.trial(condition)._replace(
        episodes=fold.episodes._make(map(exchanged, fold.episodes))
    )
