"""Reads what is different in states of formats 1 and 2."""

import re
from typing import Any

import jax
import numpy as np

from metadeconf._engine.averages import UNKNOWN
from metadeconf._engine.first_state import abstract_state
from metadeconf.base.errors import InputError
from metadeconf.base.learner import Learner
from metadeconf.base.signature import Signature

_MOMENTS = "constants.moments."
AVERAGES = re.compile(r"(state\.|best\.)?averages\.")


def has_earlier_layout(learner: Learner, signature: Signature) -> bool:
    """Tells whether this learner's states of those formats differ from its new ones.

    They do if LoRA meets stacked layers, if an NNX module has adapters or sites of its own, or if
    weights have 16 bits. Such a state keeps its layout, and so adapts and predicts as it did.
    """
    earlier = abstract_state(learner, signature._replace(earlier_layout=True))
    try:
        current = abstract_state(learner, signature._replace(earlier_layout=False))
    except InputError:
        return True
    flat = [jax.tree.flatten(state.replace(signature=None)) for state in (earlier, current)]
    return flat[0] != flat[1] or bool(earlier.signature.narrow_weights)


def with_averages(arrays: dict[str, np.ndarray], expected: dict[str, Any]) -> dict[str, np.ndarray]:
    """Adds batch norm's averages from a new state, since those formats kept none.

    A pretrained layer's own are exported as they were. No test uses any before the next outer step.
    """
    missing = {
        name: np.asarray(first)
        for name, first in expected.items()
        if AVERAGES.match(name) and name not in arrays and isinstance(first, jax.Array)
    }
    for name in [name for name in missing if name.endswith(".updates")]:
        missing[name] = np.where(missing[name] > 0, 0, UNKNOWN).astype(missing[name].dtype)
    return arrays | missing


def with_constants_moved(
    arrays: dict[str, np.ndarray], expected: dict[str, Any]
) -> dict[str, np.ndarray]:
    """Moves a function pair's running averages, which format 1 kept among its weights with their
    optimizer state and rates. Drops the moments that it kept beside a frozen module's own."""
    arrays = dict(arrays)
    for name in expected.keys() - arrays.keys():
        path = name.replace("constants.", "model.", 1)
        if (moved := arrays.get(f"params.weights.{path}")) is not None:
            spellings = (path, path.replace(".", "/"))
            arrays = {key: array for key, array in arrays.items() if not key.endswith(spellings)}
            arrays[name] = moved
    if not any(name.startswith(_MOMENTS) for name in expected):
        arrays = {name: array for name, array in arrays.items() if not name.startswith(_MOMENTS)}
    return arrays
