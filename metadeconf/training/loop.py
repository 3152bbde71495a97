"""The training loop: outer steps, selection on validation tasks, checkpoints and logs."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tensorboardX import SummaryWriter
from tqdm import tqdm

from metadeconf.analysis.evaluation import Estimate
from metadeconf.data.samplers import Sampler
from metadeconf.errors import DivergenceError
from metadeconf.initialization import init
from metadeconf.outer_loop import Info, meta_step
from metadeconf.settings import Learner
from metadeconf.state import State
from metadeconf.training.checkpoints import (
    Progress,
    latest_progress,
    open_checkpoints,
    save_progress,
)
from metadeconf.training.workdir import Workdir

# Tiny networks need many steps per dispatch; the progress bar and Ctrl-C need it to end soon.
_SECONDS_PER_DISPATCH = 0.5


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How long a run trains, and how often it is validated and checkpointed.

    It ends early once its outer steps have taken `seconds`.
    """

    steps: int
    task_batch: int
    validate_every: int
    seconds: float = math.inf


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
    fresh = Progress(state, state, getattr(sampler, "bins", None), [], 0.0)
    with open_checkpoints(workdir.checkpoints) as checkpoints:
        progress = latest_progress(checkpoints, fresh)
        if progress.bins is not None:
            sampler = dataclasses.replace(sampler, bins=progress.bins)  # type: ignore[call-arg, type-var]
        if done := int(progress.state.step):
            print(f"Resuming from step {done}.", flush=True)
        with (
            _tensorboard(workdir.tensorboard, progress) as writer,
            tqdm(
                total=schedule.steps, initial=done, unit="step", mininterval=1, disable=None
            ) as bar,
        ):
            stepper = _Stepper(learner, sampler, train_key, schedule.task_batch, bar)
            while done < schedule.steps and (left := schedule.seconds - progress.seconds) > 0:
                end = min(done + schedule.validate_every, schedule.steps)
                state, means, seconds = stepper.advance(progress.state, end, left)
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


class _Stepper:
    """Takes outer steps in dispatches of any length. The result does not depend on the length."""

    def __init__(
        self, learner: Learner, sampler: Sampler, key: jax.Array, tasks: int, bar: tqdm
    ) -> None:
        self._traced = jax.jit(functools.partial(_take_steps, learner, tasks))
        self._compiled: Any = None
        self._inputs = (sampler, key)
        self._bar = bar
        self._length = 1

    def advance(self, state: State, end: int, limit: float) -> tuple[State, Info, float]:
        """Steps until `end`, a non-finite value, or the `limit` in seconds.

        Returns the state, the mean infos and the seconds taken.
        """
        first = step = int(state.step)
        totals = Info._make(jnp.zeros(len(Info._fields), jnp.float32))
        if self._compiled is None:  # Ahead of the clock, so that compilation is not timed.
            self._compiled = self._traced.lower(*self._inputs, state, totals, end).compile()
        seconds = 0.0
        while step < end and seconds < limit and np.isfinite(totals).all():
            started = time.perf_counter()
            stop = min(step + self._length, end)
            state, totals = self._compiled(*self._inputs, state, totals, stop)
            taken = int(state.step) - step
            elapsed = time.perf_counter() - started
            self._length = math.ceil(_SECONDS_PER_DISPATCH * taken / elapsed)
            self._bar.update(taken)
            step, seconds = step + taken, seconds + elapsed
        return state, Info._make(float(total) / (step - first) for total in totals), seconds


def _take_steps(
    learner: Learner,
    tasks: int,
    sampler: Sampler,
    key: jax.Array,
    state: State,
    totals: Info,
    stop: int,
) -> tuple[State, Info]:
    def unfinished(carry: tuple[State, Info]) -> jax.Array:
        state, totals = carry
        return (state.step < stop) & jnp.isfinite(jnp.stack(totals)).all()

    def step(carry: tuple[State, Info]) -> tuple[State, Info]:
        state, totals = carry
        sample_key, step_key = jax.random.split(jax.random.fold_in(key, state.step))
        take_step = functools.partial(meta_step, learner, state, step_key)
        state, info = sampler.on_batch(take_step, sample_key, tasks)
        return state, optax.tree.add(totals, optax.tree.cast(info, jnp.float32))

    return jax.lax.while_loop(unfinished, step, (state, totals))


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
    for stale in folder.glob("events.out.tfevents.*"):
        stale.unlink()
    with SummaryWriter(str(folder)) as writer:
        for record in progress.history:
            _log(writer, record)
        yield writer


def _log(writer: SummaryWriter, record: dict[str, Any]) -> None:
    for name, value in record.items():
        if name != "step":
            writer.add_scalar(name, value, record["step"])
    writer.flush()
