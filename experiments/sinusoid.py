"""Few-shot regression on sinusoids whose inputs give the training task away.

python -m experiments.sinusoid --flagfile=experiments/flagfiles/sinusoid.cfg
"""

import functools
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from absl.flags import FlagValues
from flax import linen as nn

import metadeconf as md
from experiments.benchmarks.tour import tour
from experiments.datasets.sinusoids import FAMILIES, SinusoidSampler
from experiments.datasets.yin_test_tasks import YinTestSampler
from experiments.harness.flags import Flags
from experiments.harness.launch import all_flags, launch
from experiments.harness.learners import build_learner
from experiments.harness.methods import DataFacts
from experiments.harness.run import Benchmark
from metadeconf.audit.advice import REMOVED_INPUTS
from metadeconf.tools import require, require_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each evaluated task is scored at this many noise-free points, a round choice.
_EVALUATION_QUERIES = 100
# The encoder in Yin et al.'s notebook has this many outputs.
_ENCODER_OUTPUTS = 5
_ACTIVATIONS = {"relu": nn.relu, "silu": nn.silu}


def define_flags(define: Flags) -> None:
    """Adds the flags for the curves, their codes and the network."""
    define.choice(
        "family", "The curves and their codes; see experiments/README.md.", list(FAMILIES)
    )
    define.choice("test_code", "The code that a held-out task carries.", ["random", "nearest"])
    define.switch("hide_code", "Set the code to 0 in all tasks: the shortcut-free reference.")
    define.number("input_limit", "The inputs lie within ± this; 5 if unset.")
    define.count("test_shots", "Support examples in evaluation; --shots if unset.")
    define.switch("yin_test_tasks", "Test on the 100 tasks of Yin et al.'s notebook.")
    define.switch("tour", "Also train plain MAML and the paper's method, and show all three.")
    define.count("width", "The units in each hidden layer.", 40)
    define.count("depth", "The hidden layers.", 2)
    define.choice("activation", "What follows each of them.", list(_ACTIVATIONS))
    define.count("encoder_width", "Put an encoder with a hidden layer this wide in front.")


def build(flags: FlagValues) -> Benchmark:
    """Builds the learner, with grid tasks for training and continuous ones for the test."""
    for site in flags.dropout_sites:
        require_choice("dropout site", site, ("hidden", "input", "code", "features"))
    require(
        not flags.yin_test_tasks
        or (
            flags.family in ("amplitude", "notebook")
            and (flags.test_code, flags.hide_code) == ("random", False)
        ),
        "--yin_test_tasks needs --family=amplitude or notebook, and --test_code=random, without "
        "--hide_code.",
    )
    family = FAMILIES[flags.family]
    network = md.models.mlp(
        [flags.width] * flags.depth, activation=_ACTIVATIONS[flags.activation], first_bias_range=1.0
    )
    if flags.encoder_width:
        hidden = md.models.mlp((flags.encoder_width,), first_bias_range=1.0)
        network = nn.Sequential([hidden, nn.Dense(_ENCODER_OUTPUTS), network])
    code = family.code_columns
    facts = DataFacts(md.regression(), (code.stop,), family.label_range, {"code": code})
    learner, method = build_learner(flags, network, facts)
    train = SinusoidSampler(
        family, flags.shots, flags.queries, "exact", noisy_queries=True, hides_code=flags.hide_code
    )
    if flags.input_limit is not None:
        require(
            flags.input_limit > 0,
            f"--input_limit is {flags.input_limit}; give a finite number above 0.",
        )
        require(not flags.yin_test_tasks, "--yin_test_tasks has its own inputs; leave one out.")
        train = train.replace(input_range=(-flags.input_limit, flags.input_limit))
    known = train.replace(
        shots=flags.test_shots or flags.shots,
        queries=_EVALUATION_QUERIES,
        noisy_queries=False,
    )
    held_out = known.replace(code=flags.test_code)
    codes = (
        f"{flags.test_code} codes on held-out tasks" if code and not flags.hide_code else "no codes"
    )
    inputs = f"inputs within ±{flags.input_limit:g}, " if flags.input_limit else ""
    tasks = f"{flags.family} family, {inputs}{known.shots}-shot, {codes}"
    return Benchmark(
        description=f"Sinusoids: {tasks}.\n{method}",
        learner=learner,
        train=train,
        validation=held_out,
        test=YinTestSampler(known.shots, family.unused) if flags.yin_test_tasks else held_out,
        audit=known,
        plots={"fits": functools.partial(plot_fits, learner, known, held_out)},
        data_cures=(REMOVED_INPUTS,) * (flags.hide_code or not code),
    )


def plot_fits(
    learner: md.Learner, known: SinusoidSampler, held_out: SinusoidSampler, state: md.State
) -> "Figure":
    """Plots the model before and after adaptation, on a few training and held-out tasks."""
    from matplotlib.figure import Figure  # Slow to import.

    columns = 4
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    grid = figure.subplots(2, columns, sharex=True, sharey=True)
    for row, (label, sampler) in enumerate({"training": known, "held-out": held_out}.items()):
        episodes = jax.device_get(sampler.sample(jax.random.key(row), columns))
        for column, axes in enumerate(grid[row]):
            support, query = jax.tree.map(lambda leaf, task=column: leaf[task], episodes)
            order = np.argsort(query.x[:, 0])
            x = query.x[order]
            axes.plot(x[:, 0], query.y[order], color="black", label="true curve")
            for name, steps, style in (("before", 0, "--"), ("after", None, "-")):
                fit = md.predict(learner, md.adapt(learner, state, support, steps=steps), x)
                axes.plot(x[:, 0], fit, style, label=f"{name} adaptation")
            axes.plot(support.x[:, 0], support.y, "o", color="C2", label="support set")
            axes.set_title(f"{label} task", fontsize=10)
    figure.supxlabel("u")
    figure.supylabel("y")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def _conduct(
    flags: FlagValues, benchmark: Benchmark, folder: Path, train: Callable[[], str]
) -> str:
    """Runs the training, beside two rivals if `--tour` is set."""

    def rival(arguments: list[str]) -> Benchmark:
        return build(all_flags("sinusoid", define_flags).parse(arguments, __doc__))

    if not flags.tour:
        return train()
    require(jax.process_count() == 1, "--tour runs on one host.")
    return tour(flags, benchmark, folder, train, rival)


def main(arguments: Sequence[str]) -> None:
    """Trains, tests and audits one learner on sinusoids."""
    launch("sinusoid", __doc__, define_flags, build, arguments, _conduct)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no rival outlives a tour.
    main(sys.argv[1:])
