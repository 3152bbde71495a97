"""The training loop: outer steps, selection on validation tasks, and a progress bar."""

import contextlib
import dataclasses
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from metadeconf._engine.first_state import first_state
from metadeconf._engine.outer_loop import Info
from metadeconf._engine.speed.compiling import CompileEffort, program
from metadeconf._engine.speed.threads import thread_shares
from metadeconf._engine.state_checks import checked_episodes
from metadeconf.audit.estimate import Estimate
from metadeconf.audit.evaluation import metrics_and_errors
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import DivergenceError
from metadeconf.base.learner import Learner
from metadeconf.base.signature import Signature
from metadeconf.base.state import State
from metadeconf.training.arrays import frozen_base
from metadeconf.training.batches import HostBatches, is_traceable, traced_batches
from metadeconf.training.hosts import from_first_host, is_first_host
from metadeconf.training.migrations import has_earlier_layout
from metadeconf.training.progress import Progress
from metadeconf.training.stepper import CompiledStepper, HostStepper, Stepper
from metadeconf.training.workdir import Workdir

_RESTART = "and start again in a new work directory"


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How long a run trains, and how often it is validated and checkpointed.

    Attributes:
        patience: Stop after this many validations without a new best.
    """

    steps: int
    task_batch: int
    validate_every: int
    patience: int | None = None


class Training:
    """One training run on a sampler or an iterable of episodes.

    Attributes:
        example: A training batch.
        first: The state before any step of this run.

    Args:
        source: The sampler or iterable.
        first: A state to go on from. By default a new one is initialised.
        threads: Whether large steps run outside the compiled loop, so that all cores take a share.
        is_earlier: Whether the run resumes a work directory of an earlier format.
    """

    def __init__(
        self,
        learner: Learner,
        source: Any,
        key: jax.Array,
        schedule: Schedule,
        first: State | None = None,
        threads: bool = False,
        is_earlier: bool = False,
    ) -> None:
        self._threads = threads
        self._learner, self._source, self._schedule = learner, source, schedule
        init_key, self._key = jax.random.split(key)
        self._batches: HostBatches | None = None
        if is_traceable(source):
            self.example = source.sample(init_key, schedule.task_batch)
        else:
            first_step = 0 if first is None else int(first.step)
            self._batches = HostBatches(source, self._key, schedule.task_batch, first_step)
            self.example = self._batches.example
        if first is None:
            example = checked_episodes(learner, self.example, None)
            signature = Signature.of(learner.objective, example.query)
            earlier_layout = is_earlier and has_earlier_layout(learner, signature)
            first = first_state(learner, init_key, example, earlier_layout)
        self.first = first

    def bins_in(self, workdir: Workdir) -> Any:
        """Returns the bin labels of the sampler's pool, from the latest checkpoint if any."""
        fresh = self._fresh()
        if fresh.bins is None:
            return None
        with self._journal(workdir, fresh) as (progress, _):
            return progress.bins

    def run(
        self,
        validation: Episodes | None,
        workdir: Workdir | None,
        verbose: bool = True,
        watch: Callable[[State], dict[str, float]] | None = None,
    ) -> Progress:
        """Trains from any checkpoint in `workdir`, or from the start, to the schedule's end.

        `watch` gives further figures for the history at each validation. They decide nothing.
        """
        schedule, start = self._schedule, int(self.first.step)
        with self._journal(workdir, self._fresh()) as (progress, keep):
            done, quiet = int(progress.state.step), None if verbose and is_first_host() else True
            if done > start and verbose:
                print(f"Resuming from step {done}.", file=sys.stderr, flush=True)
            with tqdm(
                total=schedule.steps, initial=done, unit="step", mininterval=1, disable=quiet
            ) as bar:
                stepper = self._stepper(progress, done - start, bar.update)
                while done < schedule.steps and not self._has_stalled(progress):
                    end = min(done + schedule.validate_every, schedule.steps)
                    state, means, seconds = stepper.advance(progress.state, end)
                    if int(state.step) == done:
                        warnings.warn(f"The batches ran out after step {done}.", stacklevel=3)
                        break
                    done = int(state.step)
                    _stop_if_diverged(state, means, progress, workdir)
                    progress = self._validated(progress, state, means, seconds, validation)
                    progress.history[-1] |= watch(state) if watch else {}
                    keep(progress)
                    record = progress.history[-1]
                    bar.set_postfix(
                        {name: record[name] for name in ("loss", "validation") if name in record}
                    )
        if (
            validation is not None
            and progress.history
            and math.isinf(min(map(self._error, progress.history)))
        ):
            raise DivergenceError(
                "No validation score was finite, so adaptation diverges on held-out tasks. Lower "
                f"the inner learning rate or the test steps, or clip the gradients, {_RESTART}."
            )
        return progress

    def trial_steps(self) -> Iterator[tuple[State, Info]]:
        """Yields the first steps one by one, from the run's own program. It uses up no batch."""
        state = self.first
        stepper = (
            self._stepper(self._fresh(), 0, lambda _: None)
            if self._batches is None
            else HostStepper(
                self._learner, itertools.repeat(self.example), self._key, lambda _: None
            )
        )
        while True:
            state, info, _ = stepper.advance(state, int(state.step) + 1)
            yield state, info

    def _fresh(self) -> Progress:
        """Returns the progress of a run that has taken no step."""
        bins = getattr(self._source, "bins", None) if self._batches is None else None
        return Progress(self.first, self.first, from_first_host(bins), [], 0.0)

    def _stepper(self, progress: Progress, taken: int, on_steps: Callable[[int], Any]) -> Stepper:
        """Returns the stepper that suits the source, for a run that has `taken` some steps."""
        if self._batches is not None:
            self._batches.resume(progress.position, taken)
            return HostStepper(self._learner, self._batches, self._key, on_steps)
        sampler = (
            self._source if progress.bins is None else self._source.replace(bins=progress.bins)
        )
        tasks, state = self._schedule.task_batch, progress.state
        if (
            self._threads
            and sampler._has_one_shape
            and thread_shares(self._learner, state, self.example) > 1
        ):
            batches = traced_batches(sampler, self._key, tasks, int(state.step))
            return HostStepper(self._learner, batches, self._key, on_steps)
        return CompiledStepper(self._learner, sampler, self._key, tasks, on_steps)

    def _validated(
        self,
        progress: Progress,
        state: State,
        means: Info,
        seconds: float,
        validation: Episodes | None,
    ) -> Progress:
        """Scores the state on any validation tasks, and returns the progress with that record."""
        record = {"step": int(state.step), "loss": means.loss, "train": means.metric}
        record["gradient_norm"], history = means.gradient_norm, [*progress.history, record]
        if validation is not None:
            metrics, errors = metrics_and_errors(self._learner, state, validation)
            record["validation"], record["validation_ci95"], _ = Estimate.of(metrics)
            if self._learner.objective.judged_by_loss:
                record["validation_loss"] = float(errors.mean())
        is_best = validation is None or min(history, key=self._error) is record
        best = state if is_best else progress.best
        position = self._batches and self._batches.position()
        return Progress(state, best, progress.bins, history, progress.seconds + seconds, position)

    def _error(self, record: dict[str, Any]) -> float:
        """Returns a record's validation error, where lower is better and NaN counts as infinite."""
        error = record.get("validation_loss", self._learner.objective.error(record["validation"]))
        return error if math.isfinite(error) else math.inf

    def _has_stalled(self, progress: Progress) -> bool:
        """Tells whether `patience` validations have passed without a new best."""
        since = sum(record["step"] > int(progress.best.step) for record in progress.history)
        return since >= (self._schedule.patience or math.inf)

    def _journal(self, workdir: Workdir | None, fresh: Progress) -> Any:
        """Opens the work directory's `journal`, or without one a stand-in that saves nothing."""
        if workdir is None:
            return contextlib.nullcontext((fresh, lambda _: None))
        from metadeconf.training.journal import journal  # Orbax is slow to import.

        state, best = (frozen_base(self._learner, self.first, name) for name in ("state.", "best."))
        return journal(workdir, fresh, state | best)


@program(CompileEffort.BRIEF)
def _is_finite(params: Any) -> jax.Array:
    """Tells whether every parameter is finite."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()


def _stop_if_diverged(
    state: State, means: Info, last_good: Progress, workdir: Workdir | None
) -> None:
    """Raises `DivergenceError` if the mean infos or the parameters are not finite."""
    if np.isfinite(means).all() and _is_finite(state.params):
        return
    kept = ""
    if workdir and last_good.history:
        kept = (
            f" The checkpoint of step {int(last_good.state.step)} is kept in {workdir.checkpoints}."
        )
    raise DivergenceError(
        f"The loss or its gradient is not finite at step {int(state.step)}.{kept} Lower the inner "
        f"or the outer learning rate, or clip the inner gradients{f', {_RESTART}' * bool(workdir)}."
    )
