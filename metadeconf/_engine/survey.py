"""What the engine must know about a model before it runs it. One abstract pass finds it out."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import length
from metadeconf.base.learner import Learner
from metadeconf.base.model import Taps, plain_taps
from metadeconf.base.signature import Signature
from metadeconf.base.weight_names import shapes_of
from metadeconf.models.dataflow import reads_as_ids

_ROWS = 2


class Survey(NamedTuple):
    """Holds what a trace of the model shows.

    Attributes:
        output_layer: Without the library's head, the layer whose inputs are the site "features".
        exact_inputs: For each array of the inputs, whether it holds ids, which must not be rounded.
    """

    output_layer: str | None = None
    exact_inputs: tuple[bool, ...] = ()


@functools.lru_cache(maxsize=64)
def survey(learner: Learner, signature: Signature) -> Survey:
    if learner.adds_head and learner.compute_dtype is None:
        return Survey()
    x, model, met = signature.inputs.zeros(_ROWS), learner.model, []

    def taps() -> Taps:
        return plain_taps(_ROWS)._replace(earlier_layout=signature.earlier_layout)

    def record(name: str | None, values: Any) -> Any:
        met.append((name, values))
        return values

    def run(x: Any, weights: Any, constants: Any) -> Any:
        recording = taps()._replace(
            site=lambda _, values: record(None, values), before_linear=record
        )
        return model.apply(weights, constants, x, recording)

    variables = shapes_of(jax.eval_shape(lambda x: model.init(x, taps()), x))
    trace = jax.make_jaxpr(run)(x, *variables).jaxpr
    leaves = enumerate(jax.tree.leaves(x))
    exact = (
        jnp.issubdtype(leaf.dtype, jnp.floating) and reads_as_ids(trace, at) for at, leaf in leaves
    )
    return Survey(None if learner.adds_head else _output_layer(met), tuple(exact))


def _output_layer(met: list[tuple[str | None, Any]]) -> str | None:
    """Returns the last linear layer, if it is called once, on rows, and no site marks its
    inputs."""
    layers = [(name, values) for name, values in met if name]
    if not layers:
        return None
    last, inputs = layers[-1]
    marked = any(values is inputs for name, values in met if not name)
    once = [name for name, _ in layers].count(last) == 1
    return last if once and not marked and length(inputs) == _ROWS else None
