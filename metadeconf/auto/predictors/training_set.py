"""The tasks that one predictor is fitted on, and the ways to draw episodes from them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from metadeconf.auto.dataset.compounds import Compounds
from metadeconf.auto.dataset.episodes import Episodes, Rows, concatenated, joined
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.tasks import GivenTasks
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.cures import shrunk
from metadeconf.auto.predictors.preparation import Preparation, one_target

# The share of the tasks that `split` holds out, which is the customary fifth.
_HELD_OUT_SHARE = 0.2
# A round limit on the numbers that `episodes` holds in memory.
_MOST_VALUES = 30_000_000
# The query rows in a network's training episode, by rule of thumb. Tasks differ more than a task's
# rows do, so further queries would hardly steady a gradient.
_TRAINING_QUERIES = 16
# Round limits on the number of episodes that are drawn for a network to train on.
_LEAST_DRAWN, _MOST_DRAWN = 8000, 60_000
# The shares of a prior's episodes that have no support rows, and that have a random number below
# the shots. They are rules of thumb, which leave most episodes a full support set.
_EMPTY_SHARE, _FEWER_SHARE = 0.12, 0.15


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """The data and the settings for one fit of one method.

    Attributes:
        among: A mask of the tasks to train on, or of the classes if there is no task column.
        seed: Differs between folds, and between the members of an ensemble.
        regularizers, steps: The regularizers and the outer steps, if the method has a network.
        shrunken: The result of `shrunken_columns`, which says where the cure `shrink` acts.
        foundation: The fitted predictor that the method builds on, such as the prior of `Boosted`.
        target: Of several targets, the only one that a reference predicts.
        cold: Whether a prior is trained without any support rows.
        brief: Whether its compiled program serves only this short run, and so is not optimised.
        seconds: The time limit for training.
        check_in: Is called every few seconds, and raises an error if the fit was interrupted.
    """

    dataset: Dataset
    among: np.ndarray
    preparation: Preparation
    seed: int
    regularizers: Sequence[str] = ()
    steps: int = 1
    shrunken: np.ndarray | None = None
    foundation: Predictor | None = None
    target: int | None = None
    cold: bool = False
    brief: bool = False
    seconds: float = math.inf
    check_in: Callable[[], None] = lambda: None

    @property
    def key(self) -> jax.Array:
        return self.dataset.key(self.seed)

    @property
    def rows(self) -> int:
        """The number of rows in the training tasks."""
        return int(self.dataset.tasks.rows_in(self.among).sum())

    @property
    def compounds(self) -> Compounds | None:
        """The dataset's molecules, if any, without their results in the held-out tasks.

        A model could otherwise infer a held-out label from the training rows' profiles.
        """
        compounds, names = self.dataset.compounds, self.dataset.tasks.names
        return compounds and compounds.without([names[at] for at in np.flatnonzero(~self.among)])

    def drawn(self) -> Episodes:
        """Draws the episodes of row numbers from which a network's training batches are picked.

        Their count is the same in every fold, so that the folds share one compiled program.
        """
        count = min(max(_LEAST_DRAWN, 4 * len(self.among)), _MOST_DRAWN)
        name = ("episodes", self.among.tobytes(), self.seed)
        drawn = self.dataset.shared(
            name, lambda: self.dataset.tasks.draw(self.among, self.key, count)
        )
        support, query = self._with_varied_support(drawn)
        picks = np.random.default_rng(self.seed).random(query.mask.shape) - query.mask
        kept = np.arange(count)[:, None], picks.argsort(1)[:, :_TRAINING_QUERIES]
        is_long = self.dataset.task_column and query.mask.shape[1] > _TRAINING_QUERIES
        return Episodes(support, query.map(lambda field: field[kept]) if is_long else query)

    def prepared(self, episodes: Episodes) -> Iterator[Episodes]:
        """Yields episodes of row numbers as prepared inputs, in batches."""
        random = np.random.default_rng(self.seed)
        for batch in self.dataset.batches(episodes):
            if self.shrunken is not None:
                draws = random.random((len(batch.query.x), len(self.shrunken)))
                batch = shrunk(batch, self.shrunken, draws)
            batch = self.preparation.apply(batch)
            count = self.preparation.targets
            yield batch if self.target is None else one_target(batch, self.target, count)

    def episodes(self, query_rows: int, least: int = 1, most: float = math.inf) -> Episodes:
        """Draws prepared episodes with about `query_rows` query rows in all.

        Their number stays between `least` and `most`, and is lower if they would not fit in memory.
        """
        tasks, width = self.dataset.tasks, math.prod(self.dataset.schema.row_shape)
        support, query = tasks.draw(self.among, self.key, 64)
        copies = self.preparation.targets if self.target is None else 1
        wanted = max(math.ceil(query_rows / query.mask.sum(1).mean() / copies), least)
        rows = copies * (support.x.shape[1] + query.x.shape[1])
        affordable = _MOST_VALUES // (rows * max(width, copies * support.x.shape[1]))
        drawn = tasks.draw(self.among, self.key, max(int(min(wanted, affordable, most)), 1))
        return joined(list(self.prepared(self._with_varied_support(drawn))))

    def whole_tasks(self, most_values: int) -> tuple[Rows, np.ndarray]:
        """Returns the tasks' rows as prepared queries, and the task of each row.

        A long task comes in several pieces. `most_values` limits the memory.
        """
        tasks = self.dataset.tasks
        assert isinstance(tasks, GivenTasks)
        whole = tasks.whole_tasks(
            self.among, most_values // (self.dataset.schema.row_shape[0] + 20)
        )
        rows = concatenated([batch.query for batch in self.prepared(whole)])
        return rows, tasks.owners[whole.query.x]

    def split(self) -> tuple["TrainingSet", "TrainingSet"]:
        """Splits the tasks into a training and a validation set. A lone task or group is both."""
        units = self.dataset.tasks.units
        shuffled = np.random.default_rng(self.seed).permutation(np.unique(units[self.among]))
        held_out = self.among & np.isin(
            units, shuffled[: math.ceil(_HELD_OUT_SHARE * len(shuffled))]
        )
        rest = self.among & ~held_out if len(shuffled) > 1 else held_out
        return dataclasses.replace(self, among=rest), dataclasses.replace(self, among=held_out)

    def of_target(self, target: int) -> "TrainingSet":
        """Narrows to one of several targets, and to the tasks that have a label for it, if any."""
        tasks = self.dataset.tasks
        labelled = tasks.owners[~np.isnan(tasks.answers.y[:, target])]
        among = self.among & np.isin(np.arange(len(self.among)), labelled)
        return dataclasses.replace(self, among=among, target=target)

    def _with_varied_support(self, episodes: Episodes) -> Episodes:
        """Cuts some of a prior's support sets short, since new tasks come with any size from 0."""
        if not (self.preparation.for_prior and self.dataset.task_column):
            return episodes
        (count, shots), random = episodes.support.mask.shape, np.random.default_rng(self.seed)
        draws = random.random(count)
        sizes = np.where(
            draws < _EMPTY_SHARE + _FEWER_SHARE, random.integers(shots, size=count), shots
        )
        sizes[self.cold | (draws < _EMPTY_SHARE)] = 0
        # Without a support set, a task's earliest rows are queries too.
        all_rows = concatenated(episodes[::-1], axis=1)
        ranks = np.where(
            sizes[:, None] > 0,
            np.arange(all_rows.mask.shape[1]),
            random.random(all_rows.mask.shape) - all_rows.mask,
        )
        places = np.arange(count)[:, None], ranks.argsort(1)[:, : episodes.query.mask.shape[1]]
        return Episodes(episodes.support, all_rows.map(lambda field: field[places])).with_last_rows(
            sizes
        )
