"""Builds the learner that the flags describe."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import optax
from absl.flags import FlagValues

import metadeconf as md
from experiments.harness.first_weights import INITIALIZERS
from experiments.harness.flags import Flags
from experiments.harness.machine import devices_for
from experiments.harness.methods import BACKBONES, REGULARIZERS, ConfiguredPart, DataFacts
from metadeconf._engine.first_state import abstract_state
from metadeconf.base.signature import Signature
from metadeconf.tools import require, require_choice

# The weights of the multi-step loss: a schedule, a list, or None for the last step alone.
_StepWeights = Callable[..., Any] | list[float] | None

_INNER_OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "momentum": lambda rate: optax.sgd(rate, momentum=0.9),
    "adam": optax.adam,
    "rmsprop": optax.rmsprop,
}
_OUTER_OPTIMIZERS: dict[str, Callable[[optax.Schedule], optax.GradientTransformation]] = {
    "adam": optax.adam,
    "sgd": optax.sgd,
    "sign": optax.sign_sgd,
}
_OUTER_SCHEDULES: dict[str, Callable[[float, int], optax.Schedule]] = {
    "cosine": optax.cosine_decay_schedule,
    "constant": lambda rate, steps: optax.constant_schedule(rate),
}


def define_loop_flags(define: Flags) -> None:
    """Defines the flags of the inner loop and the outer loop."""
    define.count("inner_steps", "Inner steps in training.")
    define.count("test_inner_steps", "Inner steps in evaluation; --inner_steps if unset.", least=0)
    define.number("inner_learning_rate", "The inner loop's rate.")
    define.number("head_rate_factor", "The head's inner rate, as a multiple of that rate.", 1.0)
    define.choice("inner_optimizer", "What takes the inner steps.", ["sgd", *_INNER_OPTIMIZERS])
    define.switch("learn_inner_rates", "Meta-learn a rate for each weight array and inner step.")
    define.words("not_adapted", "Layers that only the outer loop changes, such as Conv_0.", "")
    define.number("inner_clip", "The limit on each inner gradient entry; 0 for none.", 0.0)
    define.switch("first_order", "Treat inner gradients as constants.")
    define.words(
        "step_weights",
        "The multi-step loss: annealed (over the whole run, if the backbone unrolls its steps), "
        "last (the last step alone), equal, or a comma list with a weight for each inner step.",
        "annealed",
    )
    define.text("initializer", f"One of {', '.join(INITIALIZERS)}; Flax's own if unset.")
    define.switch("bfloat16", "Run the network in bfloat16. Weights and losses stay in float32.")
    define.choice("outer_optimizer", "What takes the outer steps.", list(_OUTER_OPTIMIZERS))
    define.number("outer_learning_rate", "Its first rate.")
    define.choice("outer_schedule", "How that rate changes.", list(_OUTER_SCHEDULES))
    define.number("outer_clip", "The limit on the meta-gradient's norm; 0 for none.", 10.0)


def build_learner(flags: FlagValues, model: Any, facts: DataFacts) -> tuple[md.Learner, str]:
    """Returns the learner, and a line that describes its method."""
    if flags.initializer is not None:
        require_choice("initializer", flags.initializer, INITIALIZERS)
    backbone = BACKBONES[flags.backbone](flags, facts)
    regularizers = {name: REGULARIZERS[name](flags, facts) for name in _regularizer_names(flags)}
    inner = _inner_loop(flags, backbone, regularizers.values())
    schedule = _OUTER_SCHEDULES[flags.outer_schedule](flags.outer_learning_rate, flags.steps)
    clip = optax.clip_by_global_norm(flags.outer_clip) if flags.outer_clip else optax.identity()
    learner = md.learner(
        next((method.model() for method in regularizers.values() if method.model), model),
        facts.objective,
        backbone=backbone.part,
        regularizers=[method.part for method in regularizers.values()],
        optimizer=optax.chain(clip, _OUTER_OPTIMIZERS[flags.outer_optimizer](schedule)),
        inner=inner,
        # The published benchmarks normalise each batch by its own statistics.
        transductive=True,
        tasks_at_once=flags.tasks_at_once,
        devices=devices_for(flags.task_batch, flags.devices),
        compute_dtype="bfloat16" if flags.bfloat16 else None,
    )
    # A method that does not fit the model should fail before any data is fetched.
    abstract_state(learner, Signature.plain(facts.row_shape, "float32", facts.objective.ways or 1))
    added = " and ".join(map(_in_words, regularizers, regularizers.values())) or "no regularizer"
    return learner, f"Method: {_in_words(flags.backbone, backbone)} with {added}."


def _in_words(name: str, method: ConfiguredPart) -> str:
    """Returns a method's name, with its settings in brackets if it has any."""
    return f"{name} ({method.settings})" if method.settings else name


def _regularizer_names(flags: FlagValues) -> list[str]:
    """Returns the names in `--regularizers`, and refuses unknown and repeated ones."""
    names = [] if flags.regularizers == ["none"] else flags.regularizers
    for name in names:
        require_choice("regularizer", name, ("none", *REGULARIZERS))
        require(name != "none", "--regularizers lists none beside others; give one or the other.")
        require(names.count(name) == 1, f"--regularizers lists {name} twice; keep one.")
    return names


def _inner_loop(
    flags: FlagValues, backbone: ConfiguredPart, regularizers: Iterable[ConfiguredPart]
) -> md.InnerLoop:
    """Builds the inner loop from the flags, and from the methods' changes to its rates."""
    rate = flags.inner_learning_rate if backbone.inner_rate is None else backbone.inner_rate
    factor = flags.head_rate_factor * math.prod(method.head_rate_factor for method in regularizers)
    update: dict[str, Any] = {"learning_rate": rate, "head_learning_rate": rate * factor}
    if flags.inner_optimizer in _INNER_OPTIMIZERS:
        require(
            factor == 1,
            f"--inner_optimizer={flags.inner_optimizer} has one rate for all layers; "
            "set --head_rate_factor=1 and --nobins_keep_head_rate.",
        )
        update = {"optimizer": _INNER_OPTIMIZERS[flags.inner_optimizer](rate)}
    return md.InnerLoop(
        steps=flags.inner_steps,
        first_order=flags.first_order,
        test_steps=flags.test_inner_steps,
        step_weights=_step_weights(flags, unrolls=md.Need.UNROLLING not in backbone.part.lacks),
        clip=flags.inner_clip or None,
        remat=flags.remat,
        learn_rates=flags.learn_inner_rates,
        not_adapted=flags.not_adapted,
        **update,
    )


def _step_weights(flags: FlagValues, unrolls: bool) -> _StepWeights:
    """Parses `--step_weights` for the multi-step loss. None means the last step's loss alone."""
    named: dict[str, _StepWeights] = {
        "annealed": md.annealed_weights(flags.steps) if unrolls else None,
        "last": None,
        "equal": [1 / flags.inner_steps] * flags.inner_steps,
    }
    given = ",".join(flags.step_weights)
    try:
        return named[given] if given in named else [float(word) for word in flags.step_weights]
    except ValueError:
        raise md.InputError(
            f"--step_weights is {given!r}; give annealed, last, equal, or a comma list of numbers."
        ) from None
