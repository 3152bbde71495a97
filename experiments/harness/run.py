"""A whole experiment: train, select, test, audit, and write the results."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

import metadeconf as md
from experiments.harness.first_weights import redrawn
from metadeconf.audit.measuring import AFTER
from metadeconf.audit.single_model import advised_report, learner_evidence
from metadeconf.tools import replacing, without_non_finite, write_json
from metadeconf.training.loop import Schedule, Training
from metadeconf.training.workdir import Workdir

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Any fixed seed would do, but the stored results were scored on the tasks of this one.
_EVALUATION_SEED = 2022


class EvaluationKeys(NamedTuple):
    """The random keys for the validation tasks, test tasks, audited training tasks and audit.

    They do not follow the run's seed, so that all runs are scored on the same tasks.
    """

    validation: jax.Array
    test: jax.Array
    known: jax.Array
    audit: jax.Array

    @classmethod
    def fixed(cls) -> "EvaluationKeys":
        return cls(*jax.random.split(jax.random.key(_EVALUATION_SEED), 4))


class FinalTest(NamedTuple):
    """Each task's score, further entries for `results.json`, and the words that report them."""

    scores: np.ndarray
    details: Mapping[str, Any]
    text: str


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """What an experiment supplies to the run loop.

    Attributes:
        description: The tasks and the method, in words.
        audit: Training tasks as the audit scores them; `train` by default.
        data_digest: Names the data that was read, so that a run never resumes on other data.
        plots: Further plots of the selected state, by file name.
        final_test: The benchmark's own test protocol, in place of the audit's held-out score.
        data_cures: The cures that the tasks themselves hold, which advice then leaves out.
    """

    description: str
    learner: md.Learner
    train: md.data.Sampler
    validation: md.data.Sampler
    test: md.data.Sampler
    audit: md.data.Sampler | None = None
    data_digest: str = ""
    plots: Mapping[str, Callable[[md.State], "Figure"]] = dataclasses.field(default_factory=dict)
    final_test: Callable[[md.State, jax.Array], FinalTest] | None = None
    data_cures: tuple[str, ...] = ()

    def with_bins(self, bins: Any) -> "Benchmark":
        """Gives the bin labels to all samplers, which draw from one pool of examples."""
        if bins is None:
            return self
        samplers = {
            name: sampler
            for name, sampler in vars(self).items()
            if isinstance(sampler, md.data.Sampler)
        }
        binned = {
            name: sampler.replace(bins=jax.device_put(bins)) for name, sampler in samplers.items()
        }
        return dataclasses.replace(self, **binned)  # type: ignore[arg-type]


def run(
    benchmark: Benchmark,
    schedule: Schedule,
    workdir: Workdir,
    *,
    seed: int,
    validation_tasks: int,
    test_tasks: int,
    test_last: bool = False,
    track: bool = False,
    initializer: str | None = None,
) -> str:
    """Trains, then tests and audits the best state on validation tasks, and writes the results.

    Returns the audit and the test score as text on the first host, and "" on the others. The
    keyword arguments are the flags of the same names.
    """
    learner, metric = benchmark.learner, benchmark.learner.objective.metric_name
    with workdir.claimed(benchmark.data_digest):
        print(f"{benchmark.description}\nWork directory: {workdir.path}", flush=True)
        training = Training(learner, benchmark.train, jax.random.key(seed), schedule)
        if initializer:
            training.first = redrawn(training.first, initializer, jax.random.key(seed))
        benchmark = benchmark.with_bins(training.bins_in(workdir))
        validation = benchmark.validation.sample(
            EvaluationKeys.fixed().validation, validation_tasks
        )
        watch = _tracker(benchmark, validation_tasks) if track else None
        progress = training.run(validation, workdir, watch=watch)
        best, best_step = jax.device_get(progress.best), int(progress.best.step)
        if not workdir.model.exists():
            md.save(workdir.model, best)

        print(f"Testing the state of step {best_step}, the best on validation tasks.", flush=True)
        report, test = last = _audit_and_test(benchmark, best, test_tasks)
        if test_last and int(progress.state.step) > best_step:
            last = _audit_and_test(benchmark, jax.device_get(progress.state), test_tasks)
        if jax.process_index() != 0:
            return ""

        _draw(benchmark, progress.history, best, report, workdir)
        selected = next(record for record in progress.history if record["step"] == best_step)
        closed_form = md.Need.INNER_STEPS in learner.backbone.lacks
        results = {
            "description": benchmark.description,
            "metric": metric,
            **_result_entries(report, test),
            "validation": {
                "mean": selected["validation"],
                "ci95": selected["validation_ci95"],
                "tasks": validation_tasks,
            },
            "train_before": None if closed_form else report.train.before.mean,
            "train_after": report.train.after.mean,
            "best_step": best_step,
            "seconds_per_step": progress.seconds / schedule.steps,
            "history": progress.history,
            "flags": workdir.settings,
            **({"last": _result_entries(*last)} if test_last else {}),
        }
        write_json(workdir.results, without_non_finite(results))
    return f"{report}\n\n{test.text}\nResults and plots are in {workdir.path}"


def _tracker(benchmark: Benchmark, tasks: int) -> Callable[[md.State], dict[str, float]]:
    """Returns the callback for `--track`, which adds two scores to each validation's record."""
    known, held_out = _known_and_held_out(benchmark, tasks)
    return lambda state: {
        "test": md.evaluate(benchmark.learner, state, held_out).mean,
        "train_before": md.evaluate(benchmark.learner, state, known, steps=0).mean,
    }


def _known_and_held_out(benchmark: Benchmark, tasks: int) -> tuple[md.Episodes, md.Episodes]:
    """Draws the fixed training tasks and test tasks that the audit compares."""
    keys, known = EvaluationKeys.fixed(), benchmark.audit or benchmark.train
    return known.sample(keys.known, tasks), benchmark.test.sample(keys.test, tasks)


def _draw(
    benchmark: Benchmark,
    history: list[dict[str, Any]],
    best: md.State,
    report: md.Report,
    workdir: Workdir,
) -> None:
    """Saves the learning curves, the audit's bars and the benchmark's own plots."""
    from metadeconf.audit.plots import audit_bars, learning_curves  # Slow to import.

    metric = benchmark.learner.objective.metric_name
    figures = {
        "learning_curves": learning_curves(history, metric, int(best.step)),
        "audit": audit_bars(report),
        **{name: plot(best) for name, plot in benchmark.plots.items()},
    }
    for name, figure in figures.items():
        with replacing(workdir.plots / f"{name}.png") as draft:
            figure.savefig(draft, dpi=120)


def _audit_and_test(
    benchmark: Benchmark, state: md.State, tasks: int
) -> tuple[md.Report, FinalTest]:
    """Audits a state, and scores it on the test tasks."""
    objective, keys = benchmark.learner.objective, EvaluationKeys.fixed()
    known, held_out = _known_and_held_out(benchmark, tasks)
    learner = benchmark.learner
    # A benchmark knows its own shortcut, so the search among its columns is spared.
    evidence = learner_evidence(learner, state, keys.audit, known, held_out, find_shortcuts=False)
    report = advised_report(evidence, objective, known.query.x, learner, benchmark.data_cures)
    if benchmark.final_test:
        return report, benchmark.final_test(state, keys.test)
    text = f"Test {objective.metric_name}: {report.test.after} (95% interval, {tasks} tasks)"
    return report, FinalTest(evidence.measured.scores[1][AFTER, :, 0], {}, text)


def _result_entries(report: md.Report, test: FinalTest) -> dict[str, Any]:
    """Returns the entries of `results.json` for one tested state."""
    return {
        "test": md.Estimate.of(test.scores)._asdict(),
        **test.details,
        "verdict": report.verdict,
        "audit": report.to_dict(),
        "test_scores": test.scores.tolist(),
    }
