"""A cell is one method in one setting, under one reading of the paper."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from experiments.reproduction.searches import climb, keep_gains
from metadeconf.sources.cache import digest

FlagSet = Mapping[str, Any]


class TableMethod(NamedTuple):
    """A row of the tables.

    Attributes:
        searched: The flag whose value is chosen on validation tasks.
        repeated: Whether it usually has a setting's `repeated_seeds`.
        takes_added: Whether it gets the regularizers that a setting adds.
        trials: By experiment, changes of flags to try in place of that search.
        experiment: Runs in place of the setting's, once and with no search.
    """

    label: str
    backbone: str = "maml"
    regularizers: tuple[str, ...] = ()
    flags: Mapping[str, Any] = {}
    searched: str = "inner_learning_rate"
    repeated: bool = False
    takes_added: bool = True
    trials: Mapping[str, Sequence[FlagSet]] = {}
    experiment: str | None = None


class Setting(NamedTuple):
    """A data set, a network and the length of a run.

    Attributes:
        title: Says all of that in words.
        flags: They name the head's rate wherever it is not the body's, so that a reading sees it.
        searches: For each flag that a method may search, the values to try, in rising order.
        repeats: Says which methods have `repeated_seeds` in place of `seeds`.
        stands_for: The regularizers that a method's own ones mean here.
        added: Regularizers that its methods get on top.
        flags_with: Further flags for the methods that have a backbone or regularizer.
        fitted_trials: Fits a tuned method's trials to this setting.
    """

    title: str
    experiment: str
    flags: FlagSet
    searches: Mapping[str, tuple[float, ...]]
    seeds: int = 1
    repeated_seeds: int = 1
    repeats: Callable[[TableMethod], bool] = operator.attrgetter("repeated")
    stands_for: Mapping[str, tuple[str, ...]] = {}
    added: tuple[str, ...] = ()
    flags_with: Mapping[str, FlagSet] = {}
    fitted_trials: Callable[[Sequence[FlagSet]], Sequence[FlagSet]] = list


class Reading(NamedTuple):
    """One answer to a question that the paper leaves open.

    Attributes:
        regularizer: The one that it concerns, if it does not concern every method.
        experiment: Likewise.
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
    """Searches `values` under seed 0, and runs the best on validation tasks under the other seeds.

    Attributes:
        flags: As they are written on a command line.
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
        chosen = [] if value is None else [f"--{self.searched}={value}"]
        return [*self.flags, *chosen, f"--seed={seed}"]

    def search(self, merit: Callable[[Any], float]) -> None:
        climb(self.values, merit)


class TunedCell(NamedTuple):
    """Works as a `Cell` does, but each of its `values` changes some flags, as pairs."""

    experiment: str
    flags: tuple[str, ...]
    values: tuple[tuple[tuple[str, Any], ...], ...]
    seeds: int

    @property
    def name(self) -> str:
        return _name(self)

    def arguments(self, value: str, seed: int) -> list[str]:
        return [*self.flags, *value.split(), f"--seed={seed}"]

    def search(self, merit: Callable[[Any], float]) -> None:
        keep_gains(list(map(dict, self.values)), merit)


AnyCell = Cell | TunedCell


def cell_of(setting: Setting, method: TableMethod, reading: Reading) -> AnyCell:
    if method.experiment:
        return Cell(method.experiment, _written(setting.flags), None, (), 1)
    parts = [own for name in method.regularizers for own in setting.stands_for.get(name, (name,))]
    concerned = reading.regularizer in (None, *parts)
    read = reading.flags if concerned and reading.experiment in (None, setting.experiment) else {}
    flags = dict(setting.flags)
    for name in (method.backbone, *parts):
        flags |= setting.flags_with.get(name, {})
    values, fixed = setting.searches.get(method.searched, ()), dict(read)
    if reading.inner_rates and method.searched == "inner_learning_rate":
        values = (reading.inner_rates[setting.experiment],)
        fixed |= {method.searched: values[0], "head_rate_factor": 1}
        if "head_rate_factor" in flags:  # The reading's rate is for all layers.
            flags["head_rate_factor"] = 1
    repeated = setting.repeats(method) and read.items() <= flags.items()
    flags |= {"backbone": method.backbone}
    added = setting.added if method.takes_added else ()
    flags |= {"regularizers": ",".join([*parts, *added]) or "none", **read, **method.flags}
    seeds = max(setting.seeds, setting.repeated_seeds if repeated else 1)
    if trials := method.trials.get(setting.experiment):
        # No trial may undo the reading.
        changes = tuple(
            tuple({**change, **fixed}.items()) for change in setting.fitted_trials(trials)
        )
        return TunedCell(setting.experiment, _written(flags), changes, seeds)
    return Cell(setting.experiment, _written(flags), method.searched, values, seeds)


def _name(cell: AnyCell) -> str:
    """Follows from what is run, so tables share it, and no other cell's result can pass."""
    return f"{cell.experiment}-{digest(*cell)[:8]}"


def _written(flags: FlagSet) -> tuple[str, ...]:
    """In one order, with the flagfile first, so that the rest override it."""
    names = sorted(flags, key=lambda name: (name != "flagfile", name))
    return tuple(f"--{name}={flags[name]}" for name in names)
