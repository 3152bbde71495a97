"""Converts states that were stored in formats 1 and 2 as they are loaded."""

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
# Matches the names of batch norm's running averages, in a saved state or in a checkpoint.
AVERAGES = re.compile(r"(state\.|best\.)?averages\.")


def has_earlier_layout(learner: Learner, signature: Signature) -> bool:
    """Tells whether this learner's states were laid out differently in formats 1 and 2.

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
    """Fills in batch norm's running averages from a new state, since formats 1 and 2 kept none.

    A pretrained layer's averages are exported as they came. Testing uses none of the added averages
    before the next outer step.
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
    """Moves the running averages of a format 1 state from its weights to its constants.

    Format 1 kept those of an `(init, apply)` model among the weights, with optimizer state and
    inner learning rates, which are dropped. So are the batch norm moments that it kept beside those
    of a frozen module.
    """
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
