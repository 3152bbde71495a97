"""Adapts a wide dense layer without a copy of its kernel for each task.

A dense kernel's gradient is XᵀE, for the layer's inputs X and the gradient E at its outputs. After
plain gradient steps, h·W′ = h·W − Σ α·(h·Xᵀ)·E. With few support rows, keeping X and E takes far
fewer operations than keeping W′, and all tasks share the product with W.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.episodes import Rows, masked_moments
from metadeconf.model import Linear, Moments, Taps
from metadeconf.parts import Backbone, Need, Regularizer
from metadeconf.settings import Learner
from metadeconf.state import Adapted
from metadeconf.weights import MODEL, Named, by_name

# These hooks would need the adapted kernel, or its gradient, as a matrix.
_BACKBONE_HOOKS = ("rates", "inner_penalty", "merge", "outer_loss", "at_weights")
_REGULARIZER_HOOKS = ("inner_gradient", "at_weights")


class Factors(NamedTuple):
    """Stands for `inputs.T @ errors`."""

    inputs: jax.Array
    errors: jax.Array


class Change(NamedTuple):
    """What the inner steps have added to a kernel. It takes the kernel's place as a fast weight.

    Attributes:
        steps: `[steps, rows, ...]`, with zeros for the steps to come.
        probe: Zeros, whose "gradient" in a support pass is the factors of the kernel's gradient.
    """

    steps: Factors
    probe: Factors | None = None

    def probed(self) -> "Change":
        return self._replace(probe=Factors._make(jnp.zeros_like(some[0]) for some in self.steps))

    def after_step(self, step: Any, rate: Any, gradient: "Change") -> "Change":
        assert gradient.probe is not None
        taken = gradient.probe._replace(errors=-rate * gradient.probe.errors)
        return Change(jax.tree.map(lambda old, new: old.at[step].set(new), self.steps, taken))

    def applied_to(self, layer: Linear) -> jax.Array:
        assert layer.inputs is not None
        inputs, errors = (jax.lax.collapse(factor, 0, 2) for factor in self.steps)
        given = jax.lax.collapse(layer.inputs, 0, -1).astype(inputs.dtype)
        added = (given @ inputs.T) @ errors
        if self.probe is not None:
            added = _probe(added, given, self.probe)
        return layer.outputs + added.reshape(layer.outputs.shape).astype(layer.outputs.dtype)


def is_change(value: Any) -> bool:
    return isinstance(value, Change)


def change_of(layer: Linear, fast: Named) -> Change | None:
    found = (value for name, value in fast.items() if _is_kernel_of(name, layer.name))
    return next(filter(is_change, found), None)


def empty_changes(learner: Learner, state: Adapted, start: Named, support: Rows) -> Named:
    """A `Change` for each kernel on which this route is both exact and quicker."""
    weights = by_name(state.params["weights"])
    steps, plain = learner.inner.steps, _takes_plain_steps(learner)

    def gains(kernel: jax.Array, rows: int) -> bool:
        return kernel.ndim == 2 and 0 < steps * rows * sum(kernel.shape) <= kernel.size

    adapted = {name: kernel for name, kernel in start.items() if kernel is weights.get(name)}
    if not (plain and any(gains(kernel, len(support.x)) for kernel in adapted.values())):
        return {}
    return {
        name: Change(Factors._make(jnp.zeros((steps, rows, n), kernel.dtype) for n in kernel.shape))
        for name, rows in _dense_kernels(learner, state, support).items()
        if (kernel := adapted.get(name)) is not None and gains(kernel, rows)
    }


def _takes_plain_steps(learner: Learner) -> bool:
    def keeps(part: Any, base: type, hooks: tuple[str, ...]) -> bool:
        return all(getattr(type(part), hook) is getattr(base, hook) for hook in hooks)

    inner = learner.inner
    return (
        inner.optimizer is None
        and inner.clip is None
        and Need.UNROLLING not in learner.backbone.lacks
        and keeps(learner.backbone, Backbone, _BACKBONE_HOOKS)
        and all(keeps(part, Regularizer, _REGULARIZER_HOOKS) for part in learner.regularizers)
    )


def _dense_kernels(learner: Learner, state: Adapted, support: Rows) -> dict[str, int]:
    """Each kernel that serves one call of its dense layer and nothing else, with that call's rows.

    A model may tie a kernel to another layer or transform it, which only its trace shows.
    """
    rows: dict[str, int] = {}

    def linear(layer: Linear) -> jax.Array:
        if layer.inputs is not None:
            rows[layer.name] = math.prod(layer.inputs.shape[:-1])
        return layer.outputs

    def moments(values: jax.Array, axes: tuple[int, ...]) -> Moments:
        return masked_moments(values, axes, support.mask)

    def run(weights: Any) -> Any:
        taps = Taps(lambda _, values: values, linear, moments, jax.random.key(0), training=True)
        return learner.model.apply(weights[MODEL], state.constants, support.x, taps)

    weights = state.params["weights"]
    trace = jax.make_jaxpr(run)(weights).jaxpr

    def uses(variable: Any) -> list[str]:
        steps = ((step.primitive.name, operand) for step in trace.eqns for operand in step.invars)
        return [operation for operation, operand in steps if operand is variable]

    return {
        name: count
        for name, variable in zip(by_name(weights), trace.invars, strict=True)
        for layer, count in rows.items()
        if _is_kernel_of(name, layer) and uses(variable) == ["dot_general"]
    }


def _is_kernel_of(name: str, layer: str) -> bool:
    return f"{name}/".startswith(f"{layer}/kernel/")


@jax.custom_vjp
def _probe(outputs: jax.Array, inputs: jax.Array, probe: Factors) -> jax.Array:
    return outputs


_probe.defvjp(
    lambda outputs, inputs, probe: (outputs, inputs),
    lambda inputs, errors: (errors, None, Factors(inputs, errors)),
)
