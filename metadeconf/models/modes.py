"""Finds how a Flax module's dropout and batch norm are to behave at test time."""

import abc
import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from metadeconf.base.episodes import Moments, length
from metadeconf.base.model import Averaging, Model, Taps, plain_taps
from metadeconf.base.weight_names import shapes_of
from metadeconf.models.call_arguments import TEST_MODES, CallArguments
from metadeconf.models.dataflow import random_draws


class Modes(NamedTuple):
    """Describes how a module's layers behave in one pass. The defaults are those of training.

    Attributes:
        silent: Whether dropout is off, and switches such as `deterministic` are in test mode.
        task_norms: The batch norm layers that take a task's statistics in training.
        averages: Whether those use their running averages, if the module's call asks for that.
    """

    silent: bool = False
    task_norms: Collection[str] = ()
    averages: bool = False


class _Behaviour(NamedTuple):
    """Holds a pass's number of random draws, and whether each batch norm asks for averages."""

    draws: int
    averaging: list[bool]


class FlaxModel(Model):
    """The base class of the adapters for Linen and NNX, which differ in how they run a module."""

    def __init__(self, arguments: CallArguments, test_modes: Modes | None = None) -> None:
        self._arguments, self._test_modes = arguments, test_modes

    @abc.abstractmethod
    def run_in(
        self,
        weights: Any,
        constants: Any,
        x: Any,
        taps: Taps,
        modes: Modes,
        call_arguments: CallArguments,
    ) -> tuple[Any, Any]:
        """Returns the module's outputs, and its variables after the call."""

    def apply(self, weights: Any, constants: Any, x: Any, taps: Taps) -> Any:
        return self._run(weights, constants, x, taps)[0]

    def _run(self, weights: Any, constants: Any, x: Any, taps: Taps) -> tuple[Any, Any]:
        """Calls `run_in` with the modes of training or testing. The latter are found only once."""
        modes = Modes()
        if not taps.training:
            modes = self._test_modes or _modes_at_test(self, self._arguments, weights, constants, x)
            self._test_modes = modes
        return self.run_in(weights, constants, x, taps, modes, self._arguments)


def _modes_at_test(
    model: FlaxModel, arguments: CallArguments, weights: Any, constants: Any, x: Any
) -> Modes:
    """Returns the test modes: no dropout, and task statistics, unless `at_test` says otherwise.

    To find whether a switch controls dropout or batch norm, the module is traced with that switch
    flipped.
    """
    task_norms, switches = (
        norms_of_training(model, weights, constants, x),
        arguments.stated_switches,
    )
    if not switches:
        return Modes(True, task_norms)

    def behaviour(flipped: dict[str, bool]) -> _Behaviour:
        trial_arguments, wants_averages = (
            dataclasses.replace(arguments, at_test={**arguments.at_test, **flipped}),
            [],
        )

        def one_pass(key: jax.Array, weights: Any, constants: Any, x: Any) -> Any:
            plain = plain_taps(length(x), key)

            def moments(name: str, values: Any, axes: Any, mask: Any, averaging: Averaging) -> Any:
                wants_averages.append(averaging.wanted)
                return plain.moments(name, values, axes, mask)

            taps, modes = plain._replace(moments=moments), Modes(False, task_norms, True)
            return jax.tree.leaves(
                model.run_in(weights, constants, x, taps, modes, trial_arguments)[0]
            )

        trace = jax.make_jaxpr(one_pass)(jax.random.key(0), *shapes_of((weights, constants, x)))
        return _Behaviour(random_draws(trace.jaxpr), wants_averages)

    stated, others = behaviour({}), []
    for name, is_on in switches.items():
        try:
            others.append(behaviour({name: not is_on}))
        except Exception:  # A module need not work with a switch that its user never turns.
            continue
    stays_training = any(TEST_MODES.get(name) is (not is_on) for name, is_on in switches.items())
    keeps_noise = stays_training or any(other.draws < stated.draws for other in others)
    sets_norms = any(other.averaging != stated.averaging for other in others)
    return Modes(not keeps_noise, task_norms, sets_norms)


def norms_of_training(model: Model, weights: Any, constants: Any, x: Any) -> list[str]:
    """Names the batch norm layers that use a task's statistics in training, in call order."""
    names, plain = [], plain_taps(length(x), training=True)

    def moments(name: str, *args: Any) -> Moments:
        names.append(name)
        return plain.moments(name, *args)

    jax.eval_shape(lambda: model.apply(weights, constants, x, plain._replace(moments=moments)))
    return names
