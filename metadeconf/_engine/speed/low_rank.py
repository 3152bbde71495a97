"""Adapts a wide dense layer without a copy of its kernel for each task.

A dense kernel's gradient is XᵀE, for the layer's inputs X and the gradient E at its outputs. After
plain gradient steps, h·W′ = h·W − Σ α·(h·Xᵀ)·E. With few support rows, keeping X and E takes far
fewer operations than keeping W′, and all tasks share the product with W.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from metadeconf.base.episodes import Rows
from metadeconf.base.learner import Learner
from metadeconf.base.model import Linear, plain_taps
from metadeconf.base.parts import Need, overrides
from metadeconf.base.state import Adapted
from metadeconf.base.weight_names import MODEL, Named, by_name, is_under

# These hooks would need the adapted kernel, or its gradient, as a matrix.
_HOOKS = ["rates", "inner_penalty", "inner_update", "inner_gradient"]
_HOOKS += ["merge", "outer_loss", "at_weights"]


class Factors(NamedTuple):
    """Stands for `inputs.T @ errors`."""

    inputs: jax.Array
    errors: jax.Array

    def flat_inputs(self, layer: Linear) -> jax.Array:
        assert layer.inputs is not None
        return jax.lax.collapse(layer.inputs, 0, -1).astype(self.inputs.dtype)

    def after(self, layer: Linear) -> jax.Array:
        """Returns the layer's inputs times this matrix."""
        # With `@` and a transpose, the gradient would be transposed back, which is slow.
        return jnp.inner(self.flat_inputs(layer), self.inputs) @ self.errors


class Change(struct.PyTreeNode):
    """What the inner steps have added to a kernel. It takes the kernel's place as a fast weight."""

    def probed(self) -> "Change":
        """Returns the form to differentiate the support loss in."""
        return self

    def after_step(self, step: Any, rate: Any, gradient: Any) -> "Change":
        raise NotImplementedError

    def applied_to(self, layer: Linear, reads_support: bool) -> jax.Array:
        """Returns the layer's outputs.

        `reads_support` if its inputs are the support rows, untouched.
        """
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
    """Returns a `Change` for each kernel on which this route is both exact and quicker.

    `layers_of` gives the linear calls of a support pass.
    """
    weights, steps = by_name(state.params["weights"]), learner.inner.steps
    kernels: dict[str, Any] = {
        name: kernel
        for name, kernel in state.fast.items()
        if kernel.ndim == 2 and 0 < len(support.mask) <= len(kernel) and kernel is weights.get(name)
    }
    if not (
        steps and _takes_plain_steps(learner) and any(is_under(name, [MODEL]) for name in kernels)
    ):
        return {}
    layers, changes = layers_of(), {}
    operands = functools.cache(lambda: _sole_operands(learner, state, support))
    for name, kernel in kernels.items():
        calls = [layer.inputs for layer in layers if _is_kernel_of(name, layer.name)]
        if len(calls) == 1 and (inputs := calls[0]) is not None:
            change = _empty_change(kernel, inputs, support, steps)
            # Under the model's own vmap, the product has more axes than the call shows.
            if change and operands().get(name) == inputs.shape:
                changes[name] = change
    return changes


def _empty_change(kernel: jax.Array, inputs: jax.Array, support: Rows, steps: int) -> Change | None:
    if inputs is support.x and inputs.ndim == 2:
        x = inputs.astype(jnp.result_type(inputs, kernel))
        product = x @ kernel
        return _Summed(Factors(x, jnp.zeros_like(product)), x @ x.T, product)
    rows = math.prod(inputs.shape[:-1])
    if steps * rows * sum(kernel.shape) > kernel.size:
        return None
    return _StepByStep(
        Factors._make(jnp.zeros((steps, rows, n), kernel.dtype) for n in kernel.shape)
    )


def _plus(layer: Linear, added: jax.Array) -> jax.Array:
    return layer.outputs + added.reshape(layer.outputs.shape).astype(layer.outputs.dtype)


def _takes_plain_steps(learner: Learner) -> bool:
    inner = learner.inner
    return (
        inner.optimizer is None
        and not jax.sharding.get_abstract_mesh().explicit_axes  # The factors have no annotations.
        and inner.clip is None
        and not learner.objective_for("support").calls_model
        and Need.UNROLLING not in learner.backbone.lacks
        and not any(overrides(part, *_HOOKS) for part in learner.parts)
    )


def _sole_operands(learner: Learner, state: Adapted, support: Rows) -> dict[str, Any]:
    """Finds each weight that serves one product and nothing else, and the other operand's shape.

    A model may tie a kernel to another layer or transform it, which only its trace shows.
    """

    def run(weights: Any) -> Any:
        taps = plain_taps(support.mask, training=True)
        return learner.model.apply(weights[MODEL], state.constants, support.x, taps)

    weights = state.params["weights"]
    trace = jax.make_jaxpr(run)(weights).jaxpr

    def uses_of(variable: Any) -> list[Any]:
        uses = [step for step in trace.eqns for operand in step.invars if operand is variable]
        # On a mesh, Flax constrains an annotated kernel each time that it is read.
        placing = [step for step in uses if step.primitive.name == "sharding_constraint"]
        later = (use for step in placing for use in uses_of(step.outvars[0]))
        return [*(step for step in uses if step not in placing), *later]

    shapes = {}
    for name, variable in zip(by_name(weights), trace.invars, strict=True):
        uses = uses_of(variable)
        if [step.primitive.name for step in uses] == ["dot_general"]:
            shapes[name] = uses[0].invars[0].aval.shape  # type: ignore[attr-defined]
    return shapes


def _is_kernel_of(name: str, layer: str) -> bool:
    return f"{name}/".startswith(f"{layer}/kernel/")


@jax.custom_vjp
def _probe(outputs: jax.Array, inputs: jax.Array, probe: Factors) -> jax.Array:
    return outputs


_probe.defvjp(
    lambda outputs, inputs, probe: (outputs, inputs),
    lambda inputs, errors: (errors, None, Factors(inputs, errors)),
)
