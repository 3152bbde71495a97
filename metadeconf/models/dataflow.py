"""Dataflow analysis of jaxprs, which finds how a traced function uses its inputs."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

_PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "metadeconf_convolution"})
# These primitives keep an array's values and axes, up to rounding.
_PASS_THROUGH = frozenset(
    {"convert_element_type", "copy", "name", "mesh_cast", "reshard", "sharding_constraint"}
)
_SLICES = frozenset({"slice", "dynamic_slice"})


class Use(NamedTuple):
    """Describes one place where a function computes with an input array.

    Attributes:
        axes: The input's axes that remain there, in their order there. A loop over layers or a
            squeeze has removed the others.
        name: The array's `checkpoint_name`, unless it has been sliced or squeezed since.
        summed: The axes that a matrix product contracts, if the use is one.
        batched: The batch axes of that product.
    """

    axes: tuple[int, ...]
    name: str | None = None
    summed: tuple[int, ...] = ()
    batched: tuple[int, ...] = ()


def uses_of(trace: core.Jaxpr) -> list[list[Use]]:
    """Returns the uses of each input, following it into calls, loops, transposes and slices."""
    uses: list[list[Use]] = [[] for _ in trace.invars]
    whole = (Use(tuple(range(value.aval.ndim))) for value in trace.invars)  # type: ignore[attr-defined]
    _follow(trace, list(zip(uses, whole, strict=True)))
    return uses


def _follow(trace: core.Jaxpr, inputs: list[Any]) -> list[Any]:
    """Follows tracked values through a jaxpr, and records each use of them.

    Each of `inputs` is None if it is not tracked. Otherwise it is a pair: the list to append its
    uses to, and a `Use` that describes its current axes and name. The jaxpr's outputs are returned
    in the same form.
    """
    followed = dict(zip(map(id, trace.invars), inputs, strict=True))
    for equation in trace.eqns:
        operands = [followed.get(id(value)) for value in equation.invars]
        if not any(operands):
            continue
        inner = list(core.jaxprs_in_params(equation.params))
        if len(inner) == 1 and len(inner[0].invars) == len(operands):
            results = _through_call(equation, inner[0], operands)
            followed |= zip(map(id, equation.outvars), results, strict=False)
        elif operands[0] and (form := _rearranged(equation, operands[0][1])):
            followed[id(equation.outvars[0])] = operands[0][0], form
        else:
            for place, operand in enumerate(operands):
                if operand:
                    operand[0].append(_used_by(equation, place, operand[1]))
    return [followed.get(id(value)) for value in trace.outvars]


def _through_call(equation: Any, inner: core.Jaxpr, operands: list[Any]) -> list[Any]:
    """Follows tracked values through a nested jaxpr, such as a call or a scan.

    A scan removes the first axis of a stacked input, and restores it on a stacked output.
    """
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

    return list(map(leaving, _follow(inner, entering), equation.outvars))


def _rearranged(equation: Any, form: Use) -> Use | None:
    """Updates `form` for an equation that only copies, transposes or slices; else returns None."""
    kind, axes = equation.primitive.name, form.axes
    if kind in _PASS_THROUGH:
        return form._replace(name=equation.params["name"]) if kind == "name" else form
    if kind == "transpose":
        return form._replace(axes=tuple(axes[place] for place in equation.params["permutation"]))
    if kind == "squeeze":
        gone = equation.params["dimensions"]
        return Use(tuple(axis for place, axis in enumerate(axes) if place not in gone))
    return Use(axes) if kind in _SLICES else None


def _used_by(equation: Any, place: int, form: Use) -> Use:
    """Describes how an equation uses its operand at index `place`."""
    if equation.primitive.name != "dot_general":
        return Use(form.axes)
    summed, batched = (
        tuple(form.axes[axis] for axis in sides[place])
        for sides in equation.params["dimension_numbers"]
    )
    return form._replace(summed=summed, batched=batched)


def draws_randomness(trace: core.Jaxpr, place: int) -> bool:
    """Returns whether random numbers are drawn from the key that is input number `place`."""
    return _reaches(trace, [place], lambda equation: equation.primitive.name == "random_bits", ())


def random_draws(trace: core.Jaxpr) -> int:
    """Counts the places where a function draws random numbers."""
    inner = (jaxpr for equation in trace.eqns for jaxpr in core.jaxprs_in_params(equation.params))
    here = sum(equation.primitive.name == "random_bits" for equation in trace.eqns)
    return here + sum(map(random_draws, inner))


def reads_as_ids(trace: core.Jaxpr, place: int) -> bool:
    """Returns whether the float input number `place` is used as ids.

    That is so if it is cast to integers or tested for equality before any matrix product or
    convolution.
    """

    def needs_exact_value(equation: Any) -> bool:
        name, (result, *_) = equation.primitive.name, equation.outvars or [None]
        if not any(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in equation.invars):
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
    """Returns whether the inputs at `places` flow into an equation for which `is_sought` holds.

    The search does not go past the primitives named in `ends`.
    """
    followed = {id(trace.invars[place]) for place in places}
    for equation in trace.eqns:
        used = [place for place, value in enumerate(equation.invars) if id(value) in followed]
        if not used or equation.primitive.name in ends:
            continue
        if is_sought(equation):
            return True
        for inner in core.jaxprs_in_params(equation.params):
            same = len(inner.invars) == len(equation.invars)
            if _reaches(inner, used if same else range(len(inner.invars)), is_sought, ends):
                return True
        followed |= set(map(id, equation.outvars))
    return False
