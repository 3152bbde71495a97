"""Trains a method on some tasks, and keeps each stage in the work directory so that it resumes."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metadeconf.auto.predictors.archives import read_archive, write_archive
from metadeconf.auto.predictors.base import Stage
from metadeconf.auto.predictors.members import Member, restored, tagged
from metadeconf.auto.predictors.methods import Job, Method
from metadeconf.auto.predictors.training_set import TrainingSet
from metadeconf.auto.selection.effort import Effort
from metadeconf.auto.selection.workers import Workers
from metadeconf.base.errors import DamageError

# Under a time limit, the share of it that all folds of one method may train for.
_NAMED_SHARE, _SHARE = 0.4, 0.06


class Trained(NamedTuple):
    """A member at one stage, and the time that it took to get there."""

    member: Member
    steps: int
    cut_short: bool
    seconds: float


class Trainer:
    """`folder` is None if nothing is to be kept."""

    def __init__(self, effort: Effort, workers: Workers, folder: Path | None) -> None:
        self._effort, self._workers, self._folder = effort, workers, folder

    def train(
        self,
        method: Method,
        among: np.ndarray,
        seed: int,
        foundation: Member | None,
    ) -> Iterator[Trained]:
        """Trains as far as its stages are asked for. `seed` also tells a method's fits apart."""
        effort, dataset, started = self._effort, self._effort.dataset, time.monotonic()
        steps, preparation = effort.steps(method), method.preparation(dataset, among)
        share = (_NAMED_SHARE if effort.named else _SHARE) * min(
            self._workers.count / effort.folds, 1
        )
        limits = (share * effort.seconds, self._workers.check_in)
        training = TrainingSet(dataset, among, preparation, seed, *limits)
        job = Job(training, method.regularizers, steps, foundation and foundation.predictor)
        folder = self._folder and self._folder / str(method) / str(seed)
        done = _kept_stages(folder) if folder else []
        seconds = done[-1][1] if done else 0.0

        def trained(stage: Stage, taken: float) -> Trained:
            member = Member(preparation, stage.predictor).with_compounds(training.compounds)
            return Trained(member, stage.steps, stage.cut_short, taken)

        yield from itertools.starmap(trained, done)
        coming = method.kind.train(job, [stage for stage, _ in done])
        for count, stage in enumerate(coming, start=len(done) + 1):
            taken = seconds + time.monotonic() - started
            if folder:
                record = stage._asdict() | {"predictor": tagged(stage.predictor)}
                write_archive(folder / str(count), {"stage": record, "seconds": taken})
            yield trained(stage, taken)


def _kept_stages(folder: Path) -> list[tuple[Stage, float]]:
    """Reads the stages up to the first that is missing or damaged, from which training goes on."""
    done: list[tuple[Stage, float]] = []
    with contextlib.suppress(DamageError):
        while (place := folder / str(len(done) + 1)).exists():
            stored = read_archive(place)
            stage = stored["stage"] | {"predictor": restored(stored["stage"]["predictor"])}
            done.append((Stage(**stage), stored["seconds"]))
    return done
