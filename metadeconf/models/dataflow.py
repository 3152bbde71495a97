"""Follows values through a traced function, to learn what it does with them."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

_PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "metadeconf_convolution"})
# These hand an array on with its values and axes, up to rounding.
_HANDING_ON = frozenset(
    {"convert_element_type", "copy", "name", "mesh_cast", "reshard", "sharding_constraint"}
)
_SLICES = frozenset({"slice", "dynamic_slice"})


class Use(NamedTuple):
    """Describes one place where a function computes with an array.

    Attributes:
        axes: The array's axes that are left there. A loop over layers has taken the others.
        name: What `checkpoint_name` has called the array, if it arrives there whole.
        summed: The axes that a matrix product sums over, if the use is one.
        batched: The axes along which that product has a separate matrix at each index.
    """

    axes: tuple[int, ...]
    name: str | None = None
    summed: tuple[int, ...] = ()
    batched: tuple[int, ...] = ()


def uses_of(trace: core.Jaxpr) -> list[list[Use]]:
    """Returns the uses of each input, which it follows into loops and through changes of layout."""
    uses: list[list[Use]] = [[] for _ in trace.invars]
    whole = (Use(tuple(range(value.aval.ndim))) for value in trace.invars)  # type: ignore[attr-defined]
    _follow(trace, list(zip(uses, whole, strict=True)))
    return uses


def _follow(trace: core.Jaxpr, inputs: list[Any]) -> list[Any]:
    """Adds to the lists of uses. A followed value is a pair of its input's list and its form so
    far, and any other is None. Returns the same for the outputs."""
    followed = dict(zip(map(id, trace.invars), inputs, strict=True))
    for step in trace.eqns:
        operands = [followed.get(id(value)) for value in step.invars]
        if not any(operands):
            continue
        inner = list(core.jaxprs_in_params(step.params))
        if len(inner) == 1 and len(inner[0].invars) == len(operands):
            results = _through_call(step, inner[0], operands)
            followed |= zip(map(id, step.outvars), results, strict=False)
        elif operands[0] and (form := _rearranged(step, operands[0][1])):
            followed[id(step.outvars[0])] = operands[0][0], form
        else:
            for place, operand in enumerate(operands):
                if operand:
                    operand[0].append(_used_by(step, place, operand[1]))
    return [followed.get(id(value)) for value in trace.outvars]


def _through_call(step: Any, inner: core.Jaxpr, operands: list[Any]) -> list[Any]:
    """Follows values into a call or a scan. A scan takes a stack's first axis, and puts it back."""
    taken, entering = {}, []
    for operand, value in zip(operands, inner.invars, strict=True):
        if operand and len(operand[1].axes) > value.aval.ndim:  # type: ignore[attr-defined]
            uses, form = operand
            taken[id(uses)], operand = form.axes[:1], (uses, form._replace(axes=form.axes[1:]))
        entering.append(operand)

    def leaving(result: Any, value: Any) -> Any:
        if not result or len(result[1].axes) == value.aval.ndim:
            return result
        uses, form = result
        if id(uses) in taken:
            return uses, form._replace(axes=taken[id(uses)] + form.axes)
        uses.append(Use(form.axes))
        return None

    return list(map(leaving, _follow(inner, entering), step.outvars))


def _rearranged(step: Any, form: Use) -> Use | None:
    """Returns an array's form after a step that computes nothing, and None after any other."""
    kind, axes = step.primitive.name, form.axes
    if kind in _HANDING_ON:
        return form._replace(name=step.params["name"]) if kind == "name" else form
    if kind == "transpose":
        return form._replace(axes=tuple(axes[place] for place in step.params["permutation"]))
    if kind == "squeeze":
        gone = step.params["dimensions"]
        return Use(tuple(axis for place, axis in enumerate(axes) if place not in gone))
    return Use(axes) if kind in _SLICES else None


def _used_by(step: Any, place: int, form: Use) -> Use:
    if step.primitive.name != "dot_general":
        return Use(form.axes)
    summed, batched = (
        tuple(form.axes[axis] for axis in sides[place])
        for sides in step.params["dimension_numbers"]
    )
    return form._replace(summed=summed, batched=batched)


def draws_randomness(trace: core.Jaxpr, place: int) -> bool:
    """Tells whether random numbers are drawn from the key that is the input at that place."""
    return _reaches(trace, [place], lambda step: step.primitive.name == "random_bits", ())


def random_draws(trace: core.Jaxpr) -> int:
    """Counts the places where a function draws random numbers."""
    inner = (own for step in trace.eqns for own in core.jaxprs_in_params(step.params))
    here = sum(step.primitive.name == "random_bits" for step in trace.eqns)
    return here + sum(map(random_draws, inner))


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
