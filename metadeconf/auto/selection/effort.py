"""How much work a fit does. That follows from the data's size, and never from the machine."""

import dataclasses
import math

import numpy as np

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.predictors.recipes import BACKBONES

# The numbers here are rules of thumb, which keep a default fit to minutes on a CPU.
# The budget of multiplications for the forward passes of all fits of one method.
_WORK = 2.5e11
# A method that the user names gets this many times that budget. Unless it is a prior, it also aims
# for at least this many steps.
_NAMED_WORK, _NAMED_STEPS = 4, 4000
# The limits on a network's outer steps.
_LEAST_STEPS, _MOST_STEPS = 50, 100_000
# With more tasks than this, the steps grow in proportion to the tasks, up to `_MOST_LENGTHENING`.
_MANY_TASKS = 600
# With more tasks than this, one fold is large enough to choose on. Where training is costly, that
# holds from `_MANY_TASKS` on.
_PLENTY_OF_TASKS = 2500
# With more tasks than this, half of the folds hold out enough to choose on, and to audit.
_HALF_THE_FOLDS = 400
# The largest factor by which many tasks lengthen training.
_MOST_LENGTHENING = 4
# Beyond this many minutes, more time also buys more steps.
_USUAL_MINUTES = 4


@dataclasses.dataclass(frozen=True)
class Effort:
    """The budget of a fit: its folds, its ensembles' size, and each method's steps.

    Attributes:
        named: Whether the user chose the method, which then gets more of the work.
        folds: How many folds are held out in turn.
        members: The size of a stored ensemble.
    """

    dataset: Dataset
    settings: Settings
    named: bool
    folds: int
    members: int

    @classmethod
    def of(cls, dataset: Dataset, named: bool) -> "Effort":
        """Chooses the folds and the members. Large or costly data gets fewer of them."""
        all_folds, prior = len(dataset.fold_scoring_sets), BACKBONES["prior"]
        costly = 2 * all_folds * prior.steps * prior.step_cost(dataset) > _WORK
        plenty = len(dataset.tasks.names) > (_MANY_TASKS if costly else _PLENTY_OF_TASKS)
        members = 1 if plenty or dataset.schema.image_size else all_folds
        is_halved = members > 3 and len(np.unique(dataset.tasks.units)) > _HALF_THE_FOLDS
        return cls(
            dataset, dataset.settings, named, members // 2 if is_halved else members, members
        )

    @property
    def withholds_rows(self) -> bool:
        """Whether each fold's model trains without a few of its rows, for the paired audit."""
        return self.folds > 1

    @property
    def seconds(self) -> float:
        """The time limit of the whole fit, which is infinite by default."""
        return 60 * (self.settings.minutes or math.inf)

    def steps(self, method: Method) -> int:
        """Returns the outer steps for a method's network: the user's, or what the budget allows."""
        recipe = method.family.recipe
        if recipe is None or self.settings.steps:
            return self.settings.steps or 0
        usual = recipe.steps * min(
            max(len(self.dataset.tasks.names) / _MANY_TASKS, 1), _MOST_LENGTHENING
        )
        affordable = _WORK / (2 * self.members * recipe.step_cost(self.dataset))
        if self.named:
            usual, affordable = (
                max(usual, _NAMED_STEPS * (not recipe.is_prior)),
                _NAMED_WORK * affordable,
            )
        longer = max((self.settings.minutes or 0) / _USUAL_MINUTES, 1)
        return math.ceil(min(longer * max(min(usual, affordable), _LEAST_STEPS), _MOST_STEPS))
