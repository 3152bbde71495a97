"""Trains a method on some tasks, and keeps each stage in the work directory so that it resumes."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from metadeconf.auto.predictors.archives import read_archive, write_archive
from metadeconf.auto.predictors.base import Stage
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.predictors.preparation import Prepared
from metadeconf.auto.predictors.profiles import with_compounds
from metadeconf.auto.selection.effort import Effort
from metadeconf.auto.selection.workers import Workers
from metadeconf.base.codec import decode, encode
from metadeconf.base.errors import DamageError

# Under a time limit, the share of it that all folds of one method may train for: if the user named
# the method, and otherwise. They are rules of thumb, as a default fit tries over a dozen methods.
_NAMED_SHARE, _SHARE = 0.4, 0.06


class Trainer:
    """Trains one fit of a method at a time, and checkpoints its stages.

    The stages go under `folder`, from which an interrupted fit resumes. If that is None, nothing is
    written.
    """

    def __init__(self, effort: Effort, workers: Workers, folder: Path | None) -> None:
        self._effort, self._workers, self._folder = effort, workers, folder

    def train(
        self,
        method: Method,
        among: np.ndarray,
        seed: int,
        foundation: Prepared | None,
        brief: bool = False,
    ) -> Iterator[Stage]:
        """Yields the stages of one fit on the tasks `among`, each with a `Prepared` predictor.

        Training is lazy, and goes only as far as stages are asked for. `seed` also numbers a
        method's fits: a fold's is its index, and those on all tasks follow. `foundation` and
        `brief` are as in `TrainingSet`.
        """
        effort, started = self._effort, time.monotonic()
        share = (_NAMED_SHARE if effort.named else _SHARE) * min(
            self._workers.count / effort.folds, 1
        )
        is_partial = effort.withholds_rows and seed < effort.folds
        dataset = effort.dataset.for_fold(seed) if is_partial else effort.dataset
        training = dataclasses.replace(
            method.training_set(dataset, among, seed),
            steps=effort.steps(method),
            foundation=foundation and foundation.predictor,
            brief=brief,
            seconds=share * effort.seconds,
            check_in=self._workers.check_in,
        )
        kind = (method.likelihood.name or "several") if method.likelihood else "classes"
        folder = self._folder and self._folder / kind / str(method) / str(seed)
        done = _kept_stages(folder) if folder else []
        seconds = done[-1].seconds if done else 0.0
        for count, stage in enumerate(
            itertools.chain(done, method.family.train(training, done)), 1
        ):
            if count > len(done):
                seconds += time.monotonic() - started
                stage = dataclasses.replace(stage, seconds=seconds)
                if folder:
                    write_archive(folder / str(count), encode(stage))
            predictor = with_compounds(stage.predictor, training.compounds)
            yield dataclasses.replace(stage, predictor=Prepared(training.preparation, predictor))
            started = time.monotonic()


def _kept_stages(folder: Path) -> list[Stage]:
    """Reads a fit's stored stages, up to the first that is missing or damaged."""
    done: list[Stage] = []
    with contextlib.suppress(DamageError):
        while (place := folder / str(len(done) + 1)).exists():
            done.append(decode(read_archive(place)))
    return done
