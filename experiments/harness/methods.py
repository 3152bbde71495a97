"""Builds the learner that the flags describe. A new method adds one entry to a table here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import optax
from absl.flags import FlagValues

import metadeconf as md
from metadeconf.errors import InputError, require, require_choice
from metadeconf.initialization import abstract_state
from metadeconf.objectives import Objective
from metadeconf.state import Signature
from metadeconf.step_weights import StepWeights


class DataFacts(NamedTuple):
    """What methods need to know about a benchmark's data.

    Attributes:
        row_shape: The shape of one example's inputs.
        label_range: The lowest and highest training label, for regression.
        column_groups: Names for sets of input columns, which `--dropout_sites` then accepts.
    """

    row_shape: tuple[int, ...]
    label_range: tuple[float, float] | None = None
    column_groups: Mapping[str, Sequence[int]] = {}


class Method(NamedTuple):
    part: md.Regularizer
    description: str


def _dropout(flags: FlagValues, facts: DataFacts) -> Method:
    chosen, groups = flags.dropout_sites, facts.column_groups
    columns = [column for site in chosen for column in groups.get(site, ())]
    part = md.query_dropout(
        flags.dropout_rate,
        sites=["input" if site in groups else site for site in chosen],
        columns=columns if columns and "input" not in chosen else None,
        per_row=flags.dropout_per_row,
    )
    origin = "as in the paper" if chosen == ["hidden"] else "our variant; the paper's is hidden"
    return Method(part, f"query dropout {flags.dropout_rate} at site {','.join(chosen)} ({origin})")


def _bins(flags: FlagValues, facts: DataFacts) -> Method:
    part = md.bins(
        flags.bins, flags.bin_weight, facts.label_range, in_inner_loop=flags.bins_in_inner_loop
    )
    return Method(part, f"{flags.bins} bins of weight {flags.bin_weight}")


BACKBONES = {"maml": md.maml}
REGULARIZERS: dict[str, Callable[[FlagValues, DataFacts], Method]] = {
    "dropout": _dropout,
    "bins": _bins,
}


def build_learner(
    flags: FlagValues, model: Any, objective: Objective, facts: DataFacts
) -> tuple[md.Learner, str]:
    """Returns the learner, and a line that describes its method."""
    names = [] if flags.regularizers == ["none"] else flags.regularizers
    for name in names:
        require_choice("regularizer", name, ("none", *REGULARIZERS))
        require(name != "none", "--regularizers lists none beside others; give one or the other.")
        require(names.count(name) == 1, f"--regularizers lists {name} twice; keep one.")
    methods = [REGULARIZERS[name](flags, facts) for name in names]
    adam = optax.adam(optax.cosine_decay_schedule(flags.outer_learning_rate, flags.steps))
    clip = optax.clip_by_global_norm(flags.outer_clip) if flags.outer_clip else optax.identity()
    learner = md.learner(
        model,
        objective,
        backbone=BACKBONES[flags.backbone](),
        regularizers=[method.part for method in methods],
        optimizer=optax.chain(clip, adam),
        inner=md.InnerLoop(
            steps=flags.inner_steps,
            learning_rate=flags.inner_learning_rate,
            first_order=flags.first_order,
            test_steps=flags.test_inner_steps,
            step_weights=_step_weights(flags),
            head_learning_rate=flags.inner_learning_rate * flags.head_rate_factor,
            clip=flags.inner_clip or None,
        ),
        # The published benchmarks normalise each batch by its own statistics.
        transductive=True,
    )
    # A method that does not fit the model should fail before any data is fetched.
    abstract_state(learner, Signature(facts.row_shape, "float32", objective.ways or 1))
    added = " and ".join(method.description for method in methods) or "no regularizer"
    return learner, f"Method: {flags.backbone} with {added}."


def _step_weights(flags: FlagValues) -> StepWeights | list[float] | None:
    named = {"annealed": md.annealed_weights(flags.steps), "last": None}
    given = ",".join(flags.step_weights)
    try:
        return named[given] if given in named else [float(word) for word in flags.step_weights]
    except ValueError:
        raise InputError(
            f"--step_weights is {given!r}; give annealed, last, or a comma list of numbers."
        ) from None
