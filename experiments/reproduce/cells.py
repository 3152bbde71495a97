"""A cell is one method in one setting, under one reading of the paper."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from experiments.reproduce.searches import climb, keep_gains
from metadeconf.tools import digest

FlagSet = Mapping[str, Any]


class TableMethod(NamedTuple):
    """A method that has a row in the tables.

    Attributes:
        searched: The flag whose value is chosen on validation tasks.
        key_method: Whether the main comparisons rest on it, so that it may get more seeds.
        takes_added: Whether it gets the regularizers in a setting's `added`.
        trials: By experiment, changes of flags to try in place of the search.
        experiment: An experiment to run in place of the setting's, once and with no search.
    """

    label: str
    backbone: str = "maml"
    regularizers: tuple[str, ...] = ()
    flags: Mapping[str, Any] = {}
    searched: str = "inner_learning_rate"
    key_method: bool = False
    takes_added: bool = True
    trials: Mapping[str, Sequence[FlagSet]] = {}
    experiment: str | None = None


class Setting(NamedTuple):
    """A data set, a network and the length of a run.

    Attributes:
        title: The setting in words, as the tables print it.
        flags: The experiment's flags. They name the head's rate wherever it is not the body's, so
            that a reading can reset it.
        searches: For each flag that a method may search, the values to try, in rising order.
        seeds: The number of seeds that every method runs under.
        key_method_seeds: The number of seeds for a key method, if that is more than `seeds`. It
            does not apply under a reading that changes the flags.
        is_key_method: Says which methods are key methods here. By default, their own field does.
        stands_for: Maps a method's regularizer to those that replace it in this setting.
        added: Regularizers that the methods get besides their own.
        flags_with: Maps a backbone or regularizer to further flags for the methods that have it.
        fitted_trials: Adapts a tuned method's trials to this setting.
    """

    title: str
    experiment: str
    flags: FlagSet
    searches: Mapping[str, tuple[float, ...]]
    seeds: int = 1
    key_method_seeds: int = 1
    is_key_method: Callable[[TableMethod], bool] = operator.attrgetter("key_method")
    stands_for: Mapping[str, tuple[str, ...]] = {}
    added: tuple[str, ...] = ()
    flags_with: Mapping[str, FlagSet] = {}
    fitted_trials: Callable[[Sequence[FlagSet]], Sequence[FlagSet]] = list


class Reading(NamedTuple):
    """One answer to a question that the paper leaves open.

    Attributes:
        regularizer: If set, the reading's flags apply only to methods with this regularizer.
        experiment: If set, they apply only to this experiment.
        last_state: Whether it takes the scores of the last step, and not of the best one.
        inner_rates: By experiment, an inner rate for all layers, in place of the search.
    """

    label: str
    flags: Mapping[str, Any] = {}
    regularizer: str | None = None
    experiment: str | None = None
    last_state: bool = False
    inner_rates: Mapping[str, float] = {}


class Cell(NamedTuple):
    """A method's runs: a search over one flag under seed 0, then the best value under more seeds.

    Attributes:
        flags: The fixed flags, as they are written on a command line.
        searched: The flag whose value is chosen on validation tasks, or None.
        values: The values that the search may try, in rising order.
        seeds: The number of seeds, with seed 0.
    """

    experiment: str
    flags: tuple[str, ...]
    searched: str | None
    values: tuple[float, ...]
    seeds: int

    @property
    def name(self) -> str:
        return _name(self)

    def arguments(self, value: float | None, seed: int) -> list[str]:
        """Returns the command line of one run."""
        chosen = [] if value is None else [f"--{self.searched}={value}"]
        return [*self.flags, *chosen, f"--seed={seed}"]

    def search(self, merit: Callable[[Any], float]) -> None:
        """Calls `merit` on each value that the search visits."""
        climb(self.values, merit)


class TunedCell(NamedTuple):
    """A `Cell` that tries changes of several flags, each given as `(flag, value)` pairs."""

    experiment: str
    flags: tuple[str, ...]
    values: tuple[tuple[tuple[str, Any], ...], ...]
    seeds: int

    @property
    def name(self) -> str:
        return _name(self)

    def arguments(self, value: str, seed: int) -> list[str]:
        """Returns the command line of one run, where `value` holds a trial's flags as text."""
        return [*self.flags, *value.split(), f"--seed={seed}"]

    def search(self, merit: Callable[[Any], float]) -> None:
        keep_gains(list(map(dict, self.values)), merit)


AnyCell = Cell | TunedCell


def cell_of(setting: Setting, method: TableMethod, reading: Reading) -> AnyCell:
    """Combines a setting, a method and a reading into the flags, search and seeds to run."""
    if method.experiment:
        return Cell(method.experiment, _as_arguments(setting.flags), None, (), 1)
    parts = [part for name in method.regularizers for part in setting.stands_for.get(name, (name,))]
    applies = reading.regularizer in (None, *parts)
    reading_flags = (
        reading.flags if applies and reading.experiment in (None, setting.experiment) else {}
    )
    flags = dict(setting.flags)
    for name in (method.backbone, *parts):
        flags |= setting.flags_with.get(name, {})
    values, fixed = setting.searches.get(method.searched, ()), dict(reading_flags)
    if reading.inner_rates and method.searched == "inner_learning_rate":
        values = (reading.inner_rates[setting.experiment],)
        fixed |= {method.searched: values[0], "head_rate_factor": 1}
        if "head_rate_factor" in flags:  # The reading's rate is for all layers.
            flags["head_rate_factor"] = 1
    is_key = setting.is_key_method(method) and reading_flags.items() <= flags.items()
    flags |= {"backbone": method.backbone}
    added = setting.added if method.takes_added else ()
    flags |= {"regularizers": ",".join([*parts, *added]) or "none", **reading_flags, **method.flags}
    seeds = max(setting.seeds, setting.key_method_seeds if is_key else 1)
    if trials := method.trials.get(setting.experiment):
        # No trial may undo the reading.
        changes = tuple(
            tuple({**change, **fixed}.items()) for change in setting.fitted_trials(trials)
        )
        return TunedCell(setting.experiment, _as_arguments(flags), changes, seeds)
    return Cell(setting.experiment, _as_arguments(flags), method.searched, values, seeds)


def _name(cell: AnyCell) -> str:
    """Names a cell by a digest of all that it runs.

    So tables share a cell's result, and a changed setting never finds an old one.
    """
    return f"{cell.experiment}-{digest(*cell)[:8]}"


def _as_arguments(flags: FlagSet) -> tuple[str, ...]:
    """Writes flags as sorted arguments, with the flagfile first so that the rest override it."""
    names = sorted(flags, key=lambda name: (name != "flagfile", name))
    return tuple(f"--{name}={flags[name]}" for name in names)
