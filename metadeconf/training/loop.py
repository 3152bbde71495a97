"""The training loop: outer steps, selection on validation tasks, checkpoints and logs."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tensorboardX import SummaryWriter
from tqdm import tqdm

from metadeconf.analysis.evaluation import Estimate
from metadeconf.data.samplers import Sampler
from metadeconf.errors import DivergenceError
from metadeconf.initialization import init
from metadeconf.outer_loop import Info
from metadeconf.settings import Learner
from metadeconf.state import State
from metadeconf.training.checkpoints import (
    Progress,
    latest_progress,
    open_checkpoints,
    save_progress,
)
from metadeconf.training.hosts import from_first_host, is_first_host
from metadeconf.training.stepper import Stepper
from metadeconf.training.workdir import Workdir


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How long a run trains, and how often it is validated and checkpointed."""

    steps: int
    task_batch: int
    validate_every: int


def train(
    learner: Learner,
    sampler: Sampler,
    validate: Callable[[State], Estimate],
    key: jax.Array,
    schedule: Schedule,
    workdir: Workdir,
) -> Progress:
    """Trains from the last checkpoint in `workdir`, or from the start, to the schedule's end."""
    init_key, train_key = jax.random.split(key)
    state = init(learner, init_key, sampler.sample(init_key, schedule.task_batch))
    fresh = Progress(state, state, from_first_host(getattr(sampler, "bins", None)), [], 0.0)
    with open_checkpoints(workdir.checkpoints) as checkpoints:
        progress = latest_progress(checkpoints, fresh)
        if progress.bins is not None:
            sampler = dataclasses.replace(sampler, bins=progress.bins)  # type: ignore[call-arg, type-var]
        if done := int(progress.state.step):
            print(f"Resuming from step {done}.", file=sys.stderr, flush=True)
        quiet = None if is_first_host() else True
        with (
            _tensorboard(workdir.tensorboard, progress) as writer,
            tqdm(
                total=schedule.steps, initial=done, unit="step", mininterval=1, disable=quiet
            ) as bar,
        ):
            stepper = Stepper(learner, sampler, train_key, schedule.task_batch, bar.update)
            while done < schedule.steps:
                end = min(done + schedule.validate_every, schedule.steps)
                state, means, seconds = stepper.advance(progress.state, end)
                done = int(state.step)
                _stop_if_diverged(state, means, progress, workdir)
                progress = _validated(learner, progress, state, means, seconds, validate(state))
                save_progress(checkpoints, progress)
                record = progress.history[-1]
                _log(writer, record)
                bar.set_postfix(loss=record["loss"], validation=record["validation"])
    if not any(math.isfinite(record["validation"]) for record in progress.history):
        raise DivergenceError(
            "No validation score was finite, so adaptation diverges on held-out tasks. Lower "
            "--inner_learning_rate or --test_inner_steps, or set --inner_clip, and start again in "
            "a new --workdir."
        )
    return progress


def _stop_if_diverged(state: State, means: Info, good: Progress, workdir: Workdir) -> None:
    if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((means, state.params))):
        return
    kept = "There is no checkpoint yet."
    if step := int(good.state.step):
        kept = f"The checkpoint of step {step} is kept in {workdir.checkpoints}."
    raise DivergenceError(
        f"The loss or its gradient is not finite at step {int(state.step)}. {kept} Lower "
        "--inner_learning_rate or --outer_learning_rate, or set --inner_clip, and start again "
        "in a new --workdir."
    )


def _validated(
    learner: Learner,
    progress: Progress,
    state: State,
    means: Info,
    seconds: float,
    score: Estimate,
) -> Progress:
    record = {
        "step": int(state.step),
        "loss": means.loss,
        "train": means.metric,
        "gradient_norm": means.gradient_norm,
        "validation": score.mean,
        "validation_ci95": score.ci95,
    }
    history = [*progress.history, record]

    def error(record: dict[str, Any]) -> float:
        return np.nan_to_num(learner.objective.error(record["validation"]), nan=math.inf)

    best = state if min(history, key=error) is record else progress.best
    return Progress(state, best, progress.bins, history, progress.seconds + seconds)


@contextlib.contextmanager
def _tensorboard(folder: Path, progress: Progress) -> Iterator[SummaryWriter]:
    """Rewrites the log from the checkpoint, since a kill may have cut it short."""
    for stale in folder.glob("events.out.tfevents.*") if is_first_host() else ():
        stale.unlink()
    with SummaryWriter(str(folder), write_to_disk=is_first_host()) as writer:
        for record in progress.history:
            _log(writer, record)
        yield writer


def _log(writer: SummaryWriter, record: dict[str, Any]) -> None:
    for name, value in record.items():
        if name != "step":
            writer.add_scalar(name, value, record["step"])
    writer.flush()
