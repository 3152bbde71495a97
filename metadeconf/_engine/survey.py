"""Traces a model once, without computing, to find its output layer and which inputs are ids."""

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

# The number of dummy rows in the trace. Unlike 1, it cannot be mistaken for a broadcast axis.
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
    """Traces the learner's model. Only `head=False` and `compute_dtype` need the answer."""
    if learner.adds_head and learner.compute_dtype is None:
        return Survey()
    x, model, calls = signature.inputs.zeros(_ROWS), learner.model, []

    def taps() -> Taps:
        return plain_taps(_ROWS)._replace(earlier_layout=signature.earlier_layout)

    def record(name: str | None, values: Any) -> Any:
        calls.append((name, values))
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
        jnp.issubdtype(leaf.dtype, jnp.floating) and reads_as_ids(trace, index)
        for index, leaf in leaves
    )
    return Survey(None if learner.adds_head else _output_layer(calls), tuple(exact))


def _output_layer(calls: list[tuple[str | None, Any]]) -> str | None:
    """Returns the name of the last linear layer, if its inputs can serve as the site "features".

    They can if the layer is called once, has a row of inputs for each row, and no site marks those
    inputs already. `calls` has each layer's name and inputs, and None and the values for each site.
    """
    layers = [(name, values) for name, values in calls if name]
    if not layers:
        return None
    last, inputs = layers[-1]
    marked = any(values is inputs for name, values in calls if not name)
    once = [name for name, _ in layers].count(last) == 1
    return last if once and not marked and length(inputs) == _ROWS else None
