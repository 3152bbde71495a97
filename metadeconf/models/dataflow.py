"""Follows values through a traced function, to learn what it does with them."""

from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
from jax.extend import core

_PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "metadeconf_convolution"})


def draws_randomness(trace: core.Jaxpr) -> bool:
    return _reaches(
        trace, range(len(trace.invars)), lambda step: step.primitive.name == "random_bits", ()
    )


def reads_as_ids(trace: core.Jaxpr, place: int) -> bool:
    """Tells whether that input is turned into integers or tested for equality, before any layer."""

    def needs_exact_value(step: Any) -> bool:
        name, (result, *_) = step.primitive.name, step.outvars or [None]
        if not any(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in step.invars):
            return False
        is_cast = name == "convert_element_type" and jnp.issubdtype(result.aval.dtype, jnp.integer)
        return is_cast or name in ("eq", "ne")

    return _reaches(trace, [place], needs_exact_value, _PRODUCTS)


def _reaches(
    trace: core.Jaxpr,
    places: Collection[int],
    is_sought: Callable[[Any], bool],
    ends: Collection[str],
) -> bool:
    followed = {id(trace.invars[place]) for place in places}
    for step in trace.eqns:
        used = [place for place, value in enumerate(step.invars) if id(value) in followed]
        if not used or step.primitive.name in ends:
            continue
        if is_sought(step):
            return True
        for inner in core.jaxprs_in_params(step.params):
            same = len(inner.invars) == len(step.invars)
            if _reaches(inner, used if same else range(len(inner.invars)), is_sought, ends):
                return True
        followed |= set(map(id, step.outvars))
    return False
