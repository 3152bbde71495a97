"""The keyword arguments of a Flax module's call, which differ between training and testing."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from metadeconf.base.episodes import length
from metadeconf.base.errors import InputError, require
from metadeconf.base.model import Model, Taps, plain_taps
from metadeconf.base.weight_names import shapes_of
from metadeconf.models.dataflow import draws_randomness

# The usual names of a module's mode, and the value of each at test time.
TEST_MODES = dict.fromkeys(("train", "training", "is_train", "is_training"), False)
TEST_MODES |= dict.fromkeys(("deterministic", "inference", "eval", "is_eval", "eval_mode"), True)
_STREAMS = "rngs"


@dataclasses.dataclass(frozen=True)
class CallArguments:
    """Holds a call's arguments in training, and those that replace them at test time.

    A switch is a boolean argument, such as `train` or `deterministic`.

    Attributes:
        at_test: The test values of the switches in `TEST_MODES`, overridden by `stated`.
        stated: The `at_test` that the user gave, or None.
    """

    in_training: Mapping[str, Any]
    at_test: Mapping[str, Any]
    stated: Mapping[str, Any] | None

    @classmethod
    def of(
        cls, module: Any, given: Mapping[str, Any], at_test: Mapping[str, Any] | None
    ) -> "CallArguments":
        """Checks the arguments against the module's signature, and works out the test values."""
        signature = inspect.signature(type(module).__call__)
        if isinstance(module, nnx.Module) and _STREAMS in signature.parameters:
            given = {_STREAMS: nnx.Rngs(0), **given}
        try:
            signature.bind(module, "rows", **given)
            signature.bind(module, "rows", **{**given, **(at_test or {})})
        except TypeError as error:
            raise InputError(
                f"{type(module).__name__} cannot be called on rows ({error}); give its further "
                "arguments as in md.models.from_flax(module, train=True)."
            ) from error
        defaults = {name: entry.default for name, entry in signature.parameters.items()}
        return cls(given, modes_for_testing(defaults | dict(given)) | dict(at_test or {}), at_test)

    @property
    def stated_switches(self) -> dict[str, bool]:
        """The switches that the user has chosen for test time.

        An empty `at_test` chooses the training values of the switches that are not in `TEST_MODES`.
        """
        if self.stated is None:
            return {}
        unknown = {name: on for name, on in self.in_training.items() if name not in TEST_MODES}
        return _switches(self.stated or unknown)

    def for_pass(self, taps: Taps) -> dict[str, Any]:
        """Returns the arguments for one pass, with fresh random keys so that its noise is new."""
        arguments = {**self.in_training, **({} if taps.training else self.at_test)}
        return {
            name: _redrawn(name, value, taps.key, place)
            for place, (name, value) in enumerate(arguments.items())
        }

    def check_test_mode(self, name: str, model: Model, variables: Any, x: Any) -> None:
        """Refuses a module that is random at test time, if an unknown switch may be the cause."""
        unknown = [key for key in _switches(self.in_training) if key not in TEST_MODES]
        if self.stated is not None or not unknown:
            return

        def run_at_test(key: jax.Array, variables: Any, x: Any) -> Any:
            return model.apply(*variables, x, plain_taps(length(x), key))  # type: ignore[call-arg]

        trace = jax.make_jaxpr(run_at_test)(jax.random.key(0), *shapes_of((variables, x)))
        require(
            not draws_randomness(trace.jaxpr, 0),
            f"{name} is still random at test time, and {' or '.join(unknown)} may be the cause; "
            f"give its value for testing, as in from_flax(..., at_test={{{unknown[0]!r}: "
            f"{not self.in_training[unknown[0]]}}}), or at_test={{}} to keep the noise.",
        )


def modes_for_testing(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the changes that put a call's arguments, or a module's attributes, in test mode."""
    return {name: mode for name, mode in TEST_MODES.items() if settings.get(name) is (not mode)}


def reseed(node: Any, key: jax.Array) -> None:
    """Gives each of an NNX object's random streams a key of its own."""
    streams = [leaf for _, leaf in nnx.iter_graph(node) if isinstance(leaf, nnx.RngKey)]
    for place, stream in enumerate(streams):
        stream.set_value(_keys(jax.random.fold_in(key, place), stream[...].shape))


def _switches(arguments: Mapping[str, Any]) -> dict[str, bool]:
    """Returns the boolean arguments."""
    return {name: value for name, value in arguments.items() if isinstance(value, bool)}


def _redrawn(name: str, value: Any, key: jax.Array, place: int) -> Any:
    """Returns a fresh key or `nnx.Rngs` in place of one, and any other argument unchanged.

    `place` is the argument's index. A raw uint32 key is recognised by its shape and its `name`.
    """
    dtype, stream = getattr(value, "dtype", None), 2**20 + place
    if isinstance(value, nnx.Rngs | nnx.RngStream):
        reseed(value := nnx.clone(value), jax.random.fold_in(key, stream))
    elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _keys(jax.random.fold_in(key, stream), value.shape)
    elif dtype == jnp.uint32 and value.shape == (2,) and ("key" in name or "rng" in name):
        return jax.random.key_data(jax.random.fold_in(key, stream))
    return value


def _keys(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns typed keys of that shape, since layers under `nnx.scan` or `nnx.vmap` hold stacks."""
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    return jax.random.split(key, shape) if shape else key
