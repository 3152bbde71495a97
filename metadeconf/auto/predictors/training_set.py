"""The tasks that one predictor is fitted on, as it will see them."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from metadeconf.auto.dataset.batches import in_batches, joined
from metadeconf.auto.dataset.compounds import Compounds
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.preparation import Preparation
from metadeconf.base.episodes import Episodes

_HELD_OUT_SHARE = 0.2
_MOST_VALUES = 30_000_000
_LEAST_DRAWN, _MOST_DRAWN = 8000, 60_000


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """Holds the tasks that one predictor is fitted on.

    Attributes:
        among: Marks the tasks, or the classes of a pool.
        seed: Differs between the members of an ensemble.
        seconds: The time for training.
        check_in: Is called every few seconds, and raises an error if the fit was interrupted.
    """

    dataset: Dataset
    among: np.ndarray
    preparation: Preparation
    seed: int
    seconds: float = math.inf
    check_in: Callable[[], None] = lambda: None

    @property
    def key(self) -> jax.Array:
        return self.dataset.key(self.seed)

    @property
    def rows(self) -> int:
        return int(self.dataset.tasks.rows_in(self.among).sum())

    @property
    def compounds(self) -> Compounds | None:
        """Returns the dataset's, without the results of the tasks that are held out.

        A model could otherwise tell a held-out label from the training rows' profiles.
        """
        compounds, names = self.dataset.compounds, self.dataset.tasks.names
        return compounds and compounds.without([names[at] for at in np.flatnonzero(~self.among)])

    def drawn(self) -> Episodes:
        """Draws many episodes of row numbers.

        Their count is the same in every fold, and so are the programs that read them.
        """
        count = min(max(_LEAST_DRAWN, 4 * len(self.among)), _MOST_DRAWN)
        name = ("episodes", self.among.tobytes(), self.seed)
        return self.dataset.shared(
            name, lambda: self.dataset.tasks.draw(self.among, self.key, count)
        )

    def prepared(self, episodes: Episodes) -> Iterator[Episodes]:
        """Episodes of row numbers as prepared inputs, in batches."""
        for batch, real in in_batches(self.dataset.schema, self.dataset.stored, episodes):
            yield jax.tree.map(lambda leaf, real=real: leaf[:real], self.preparation.apply(batch))

    def episodes(self, query_rows: int, least: int = 1) -> Episodes:
        """Returns prepared episodes with about that many query rows, or as many as fit in
        memory."""
        tasks, width = self.dataset.tasks, math.prod(self.dataset.schema.row_shape)
        support, query = tasks.draw(self.among, self.key, 64)
        copies = len(self.preparation.targets)
        wanted = max(math.ceil(query_rows / query.mask.sum(1).mean() / copies), least)
        rows = copies * (support.x.shape[1] + query.x.shape[1])
        fitting = _MOST_VALUES // (rows * max(width, copies * support.x.shape[1]))
        drawn = tasks.draw(self.among, self.key, max(min(wanted, fitting), 1))
        return joined(list(self.prepared(drawn)))

    def split(self) -> tuple["TrainingSet", "TrainingSet"]:
        """Splits into most of the tasks and the others. A single task or group serves as both."""
        units = self.dataset.tasks.units
        own = np.random.default_rng(self.seed).permutation(np.unique(units[self.among]))
        held_out = self.among & np.isin(units, own[: math.ceil(_HELD_OUT_SHARE * len(own))])
        rest = self.among & ~held_out if len(own) > 1 else held_out
        return dataclasses.replace(self, among=rest), dataclasses.replace(self, among=held_out)

    def of_target(self, target: int) -> "TrainingSet":
        """Narrows to one of several targets, and the tasks that have a label for it.

        There may be none.
        """
        tasks, among = self.dataset.tasks, self.among
        if len(self.preparation.targets) > 1:
            labelled = tasks.owners[~np.isnan(tasks.labels[:, target])]
            among = among & np.isin(np.arange(len(among)), labelled)
        preparation = self.preparation.replace(targets=(target,))
        return dataclasses.replace(self, among=among, preparation=preparation)
