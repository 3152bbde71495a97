"""Trains plain MAML and the paper's method beside a run on sinusoids, and shows all three."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl.flags import FlagValues

import metadeconf as md
from experiments.harness.processes import RESULTS, Processes, RunFailed
from experiments.harness.run import Benchmark, EvaluationKeys
from metadeconf.tools import aligned, replacing

# Each has the paper's network, and the inner rate that validation tasks chose in Table 1.
_RIVALS = {
    "plain MAML": ("--regularizers=none", "--inner_learning_rate=0.03"),
    "the paper's dropout and bins": ("--dropout_sites=hidden", "--inner_learning_rate=0.09"),
}
_SHARED_FLAGS = (
    *("family", "test_code", "hide_code", "yin_test_tasks", "shots", "test_shots", "queries"),
    *("seed", "steps", "task_batch", "validate_every", "validation_tasks", "test_tasks"),
)
_PLOT = "plots/tour.png"
_PLOTTED_TASKS = 4  # One task stands for each quartile of the error.

Build = Callable[[list[str]], Benchmark]


class Contestant(NamedTuple):
    """A finished run that has a row in the tour's table and plot."""

    label: str
    learner: md.Learner
    folder: Path

    @property
    def results(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / RESULTS).read_bytes()))

    def row(self) -> list[str]:
        """Returns the cells of this run's row in the table."""
        results = self.results
        flags, known = results["flags"], results["audit"]["train"]
        return [
            self.label,
            f"{flags['depth']}×{flags['width']}",
            *(f"{md.Estimate.from_dict(known[name]).mean:.2f}" for name in ("before", "after")),
            "{:.2f} ± {:.2f}".format(*md.Estimate.from_dict(results["test"])[:2]),
            results["verdict"],
        ]


def tour(
    flags: FlagValues, benchmark: Benchmark, folder: Path, train: Callable[[], Any], build: Build
) -> str:
    """Trains the rivals beside the main run, plots all three, and returns the text to print.

    The rivals take turns in another process while `train` runs. `build` makes a rival's benchmark
    from its command-line arguments.
    """
    shared = [flags[name].serialize() for name in _SHARED_FLAGS if flags[name].value is not None]
    rivals = {label: [*shared, *arguments] for label, arguments in _RIVALS.items()}
    processes = Processes(folder / "rivals", jobs=1)
    print(f"Also training {' and '.join(rivals)} on the same tasks.", flush=True)
    with ThreadPoolExecutor(1) as pool:
        started = {
            label: pool.submit(processes, "sinusoid", arguments)
            for label, arguments in rivals.items()
        }
        try:
            train()
            finished = [label for label, future in started.items() if future.result()]
        except RunFailed as error:
            raise md.InputError(f"A rival failed: {error}") from error
        finally:
            processes.stop()
    contestants = [
        Contestant(
            label, build(rivals[label]).learner, processes.folder_of("sinusoid", rivals[label])
        )
        for label in finished
    ]
    parts = [flags.backbone, *(name for name in flags.regularizers if name != "none")]
    contestants.append(Contestant(" + ".join(parts), benchmark.learner, folder))
    _draw(contestants, _typical_tasks(benchmark, contestants[0]), folder / _PLOT)
    diverged = [f"Training diverged for {label}." for label in rivals if label not in finished]
    closing = f"{_PLOT} has their curves, and {RESULTS} the last row's scores, in\n{folder}"
    constant = md.Estimate.from_dict(contestants[-1].results["audit"]["test"]["constant"]).mean
    reading = (
        f"The last row is this run's own. A constant scores {constant:.2f} on new tasks. A model\n"
        "that does well with no support set has learned its training tasks by heart."
    )
    return "\n".join([_table(contestants), "", *diverged, reading, closing])


def _typical_tasks(benchmark: Benchmark, first: Contestant) -> md.Episodes:
    """Returns the median test task of each quartile of the first contestant's error.

    A few random tasks could all be easy.
    """
    ranked = np.argsort(np.array(first.results["test_scores"], float))
    middles = (np.arange(_PLOTTED_TASKS) + 0.5) / _PLOTTED_TASKS * len(ranked)
    tasks = benchmark.test.sample(EvaluationKeys.fixed().test, len(ranked))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[ranked[middles.astype(int)]], tasks)


def _table(contestants: list[Contestant]) -> str:
    """Formats each contestant's errors and verdict as aligned text."""
    lines = [
        ["", "", "training tasks,", "training tasks,", "new tasks,", ""],
        ["mean squared error", "layers", "no support set", "adapted", "adapted", "verdict"],
        *(contestant.row() for contestant in contestants),
    ]
    return aligned(lines)


def _draw(contestants: list[Contestant], episodes: md.Episodes, path: Path) -> None:
    """Saves a grid of fitted curves, with a row for each contestant and a column for each task."""
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(12, 7), layout="constrained")
    grid = figure.subplots(
        len(contestants), _PLOTTED_TASKS, sharex=True, sharey=True, squeeze=False
    )
    for row, (label, learner, folder) in zip(grid, contestants, strict=True):
        state = md.load(folder / "model", learner)
        for place, axes in enumerate(row):
            support, query = jax.tree.map(lambda leaf, at=place: leaf[at], episodes)
            order = np.argsort(query.x[:, 0])
            x = query.x[order]
            fit = md.predict(learner, md.adapt(learner, state, support), x)
            axes.plot(x[:, 0], query.y[order], color="black", label="true curve")
            axes.plot(x[:, 0], fit, color="C1", linewidth=2, label="prediction")
            axes.plot(support.x[:, 0], support.y, "o", color="C2", label="support set")
        row[0].set_title(label, loc="left")
    figure.supxlabel(
        f"u, in the same new tasks, from an easy one for {contestants[0].label} to a hard one"
    )
    figure.supylabel("y")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=120)
