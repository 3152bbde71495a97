"""Adapts a wide dense layer without a copy of its kernel for each task.

A dense kernel's gradient is XᵀE, for the layer's inputs X and the gradient E at its outputs. After
plain gradient steps, h·W′ = h·W − Σ α·(h·Xᵀ)·E. With few support rows, keeping X and E takes far
fewer operations than keeping W′, and all tasks share the product with W.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from metadeconf.episodes import Rows, masked_moments
from metadeconf.model import Linear, Moments, Taps
from metadeconf.parts import Backbone, Need, Regularizer
from metadeconf.settings import Learner
from metadeconf.state import Adapted
from metadeconf.weights import MODEL, Named, by_name, is_under

# These hooks would need the adapted kernel, or its gradient, as a matrix.
_BACKBONE_HOOKS = ("rates", "inner_penalty", "merge", "outer_loss", "at_weights")
_REGULARIZER_HOOKS = ("inner_gradient", "at_weights")


class Factors(NamedTuple):
    """Stands for `inputs.T @ errors`."""

    inputs: jax.Array
    errors: jax.Array

    def flat_inputs(self, layer: Linear) -> jax.Array:
        assert layer.inputs is not None
        return jax.lax.collapse(layer.inputs, 0, -1).astype(self.inputs.dtype)

    def after(self, layer: Linear) -> jax.Array:
        """The layer's inputs times this matrix."""
        return (self.flat_inputs(layer) @ self.inputs.T) @ self.errors


class Change(struct.PyTreeNode):
    """What the inner steps have added to a kernel. It takes the kernel's place as a fast weight."""

    def probed(self) -> "Change":
        """The form to differentiate the support loss in."""
        return self

    def after_step(self, step: Any, rate: Any, gradient: Any) -> "Change":
        raise NotImplementedError

    def applied_to(self, layer: Linear, reads_support: bool) -> jax.Array:
        """The layer's outputs. `reads_support` if its inputs are the support rows, untouched."""
        raise NotImplementedError


class _StepByStep(Change):
    """For a layer whose inputs change with every step.

    Attributes:
        steps: `[steps, rows, ...]`, with zeros for the steps to come.
        probe: Zeros, whose "gradient" in a support pass is the factors of the kernel's gradient.
    """

    steps: Factors
    probe: Factors | None = None

    def probed(self) -> Change:
        return self.replace(probe=Factors._make(jnp.zeros_like(some[0]) for some in self.steps))

    def after_step(self, step: Any, rate: Any, gradient: Any) -> Change:
        taken = gradient.probe._replace(errors=-rate * gradient.probe.errors)
        return _StepByStep(jax.tree.map(lambda old, new: old.at[step].set(new), self.steps, taken))

    def applied_to(self, layer: Linear, reads_support: bool) -> jax.Array:
        whole = Factors._make(jax.lax.collapse(factor, 0, 2) for factor in self.steps)
        added = whole.after(layer)
        if self.probe is not None:
            added = _probe(added, whole.flat_inputs(layer), self.probe)
        return _plus(layer, added)


class _Summed(Change):
    """For a layer that reads the support rows. X never changes, so the steps' errors add up.

    Attributes:
        gram: X·Xᵀ.
        product: X·W′, which a step moves without forming W′.
    """

    total: Factors
    gram: jax.Array
    product: jax.Array

    def after_step(self, step: Any, rate: Any, gradient: Any) -> Change:
        errors = (-rate * gradient.product).astype(self.product.dtype)
        total = self.total._replace(errors=self.total.errors + errors)
        return self.replace(total=total, product=self.product + self.gram @ errors)

    def applied_to(self, layer: Linear, reads_support: bool) -> jax.Array:
        if not reads_support:
            return _plus(layer, self.total.after(layer))
        outputs = self.product if layer.bias is None else self.product + layer.bias
        return outputs.astype(layer.outputs.dtype)


def is_change(value: Any) -> bool:
    return isinstance(value, Change)


def change_of(layer: Linear, fast: Named) -> Change | None:
    found = (value for name, value in fast.items() if _is_kernel_of(name, layer.name))
    return next(filter(is_change, found), None)


def empty_changes(
    learner: Learner, state: Adapted, support: Rows, layers_of: Callable[[], Sequence[Linear]]
) -> Named:
    """A `Change` for each kernel on which this route is both exact and quicker.

    `layers_of` gives the linear calls of a support pass.
    """
    weights, steps = by_name(state.params["weights"]), learner.inner.steps
    kernels = {
        name: kernel
        for name, kernel in state.fast.items()
        if kernel.ndim == 2 and 0 < len(support.x) <= len(kernel) and kernel is weights.get(name)
    }
    if not (
        steps and _takes_plain_steps(learner) and any(is_under(name, [MODEL]) for name in kernels)
    ):
        return {}
    changes: Named = {}
    for layer, (name, kernel) in itertools.product(layers_of(), kernels.items()):
        if layer.inputs is None or not _is_kernel_of(name, layer.name):
            continue
        rows = math.prod(layer.inputs.shape[:-1])
        if layer.inputs is support.x and support.x.ndim == 2:
            x = support.x.astype(jnp.result_type(support.x, kernel))
            product = x @ kernel
            changes[name] = _Summed(Factors(x, jnp.zeros_like(product)), x @ x.T, product)
        elif steps * rows * sum(kernel.shape) <= kernel.size:
            zeros = (jnp.zeros((steps, rows, size), kernel.dtype) for size in kernel.shape)
            changes[name] = _StepByStep(Factors._make(zeros))
    untied = _used_in_one_product(learner, state, support) if changes else ()
    return {name: change for name, change in changes.items() if name in untied}


def _plus(layer: Linear, added: jax.Array) -> jax.Array:
    return layer.outputs + added.reshape(layer.outputs.shape).astype(layer.outputs.dtype)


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


def _used_in_one_product(learner: Learner, state: Adapted, support: Rows) -> set[str]:
    """A model may tie a kernel to another layer or transform it, which only its trace shows."""

    def moments(values: jax.Array, axes: tuple[int, ...]) -> Moments:
        return masked_moments(values, axes, support.mask)

    def run(weights: Any) -> Any:
        key = jax.random.key(0)
        taps = Taps(lambda _, values: values, lambda call: call.outputs, moments, key, True)
        return learner.model.apply(weights[MODEL], state.constants, support.x, taps)

    weights = state.params["weights"]
    trace = jax.make_jaxpr(run)(weights).jaxpr

    def uses(variable: Any) -> list[str]:
        steps = ((step.primitive.name, operand) for step in trace.eqns for operand in step.invars)
        return [operation for operation, operand in steps if operand is variable]

    named = zip(by_name(weights), trace.invars, strict=True)
    return {name for name, variable in named if uses(variable) == ["dot_general"]}


def _is_kernel_of(name: str, layer: str) -> bool:
    return f"{name}/".startswith(f"{layer}/kernel/")


@jax.custom_vjp
def _probe(outputs: jax.Array, inputs: jax.Array, probe: Factors) -> jax.Array:
    return outputs


_probe.defvjp(
    lambda outputs, inputs, probe: (outputs, inputs),
    lambda inputs, errors: (errors, None, Factors(inputs, errors)),
)
