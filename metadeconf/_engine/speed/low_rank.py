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


class GradientFactors(NamedTuple):
    """Stands for the matrix `inputs.T @ errors`, which is never formed.

    Attributes:
        inputs: X, a dense layer's inputs, `[rows, inputs]`.
        errors: E, the gradient at its outputs, `[rows, outputs]`. In a `Change` it is times −α.
    """

    inputs: jax.Array
    errors: jax.Array

    def flat_inputs(self, layer: Linear) -> jax.Array:
        """Returns a layer's inputs as a matrix `[rows, inputs]`, in the factors' type."""
        assert layer.inputs is not None
        return jax.lax.collapse(layer.inputs, 0, -1).astype(self.inputs.dtype)

    def after(self, layer: Linear) -> jax.Array:
        """Returns the layer's inputs times this matrix."""
        # With `@` and a transpose, the gradient would be transposed back, which is slow.
        return jnp.inner(self.flat_inputs(layer), self.inputs) @ self.errors


class Change(struct.PyTreeNode):
    """What the inner steps have added to a dense kernel, in low-rank form.

    It takes the kernel's place among the fast weights.
    """

    def probed(self) -> "Change":
        """Returns this change in the form in which the support loss is differentiated."""
        return self

    def after_step(self, step: Any, rate: Any, gradient: Any) -> "Change":
        """Returns the change after one more gradient descent step, whose index is `step`."""
        raise NotImplementedError

    def applied_to(self, layer: Linear, reads_support: bool) -> jax.Array:
        """Returns the layer's outputs under the adapted kernel.

        `reads_support` says that the layer's inputs are the support rows, unaltered.
        """
        raise NotImplementedError


class _StepByStep(Change):
    """A change that keeps each step's factors, for a layer whose inputs change with every step.

    Attributes:
        steps: The factors, `[steps, rows, ...]`, with zeros for the steps to come.
        probe: Zeros, whose "gradient" in a support pass is the factors of the kernel's gradient.
    """

    steps: GradientFactors
    probe: GradientFactors | None = None

    def probed(self) -> Change:
        return self.replace(
            probe=GradientFactors._make(jnp.zeros_like(factor[0]) for factor in self.steps)
        )

    def after_step(self, step: Any, rate: Any, gradient: Any) -> Change:
        taken = gradient.probe._replace(errors=-rate * gradient.probe.errors)
        return _StepByStep(jax.tree.map(lambda old, new: old.at[step].set(new), self.steps, taken))

    def applied_to(self, layer: Linear, reads_support: bool) -> jax.Array:
        all_steps = GradientFactors._make(jax.lax.collapse(factor, 0, 2) for factor in self.steps)
        added = all_steps.after(layer)
        if self.probe is not None:
            added = _probe(added, all_steps.flat_inputs(layer), self.probe)
        return _outputs_plus(layer, added)


class _Summed(Change):
    """A change for a first layer, whose inputs X are the support rows at every step.

    Since X never changes, the steps' errors add up to one pair of factors.

    Attributes:
        total: X, and the sum of the steps' errors so far.
        gram: X·Xᵀ.
        product: X·W′, which a step moves without forming W′.
    """

    total: GradientFactors
    gram: jax.Array
    product: jax.Array

    def after_step(self, step: Any, rate: Any, gradient: Any) -> Change:
        errors = (-rate * gradient.product).astype(self.product.dtype)
        total = self.total._replace(errors=self.total.errors + errors)
        return self.replace(total=total, product=self.product + self.gram @ errors)

    def applied_to(self, layer: Linear, reads_support: bool) -> jax.Array:
        if not reads_support:
            return _outputs_plus(layer, self.total.after(layer))
        outputs = self.product if layer.bias is None else self.product + layer.bias
        return outputs.astype(layer.outputs.dtype)


def is_change(value: Any) -> bool:
    """Tells whether a fast weight is a low-rank `Change`, and not an array."""
    return isinstance(value, Change)


def change_of(layer: Linear, fast: Named) -> Change | None:
    """Returns the `Change` of a layer's kernel among the fast weights, if it has one."""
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
    """Returns a kernel's change before any step, or None if its factors would be too large."""
    if inputs is support.x and inputs.ndim == 2:
        x = inputs.astype(jnp.result_type(inputs, kernel))
        product = x @ kernel
        return _Summed(GradientFactors(x, jnp.zeros_like(product)), x @ x.T, product)
    rows = math.prod(inputs.shape[:-1])
    if steps * rows * sum(kernel.shape) > kernel.size:
        return None
    return _StepByStep(
        GradientFactors._make(jnp.zeros((steps, rows, n), kernel.dtype) for n in kernel.shape)
    )


def _outputs_plus(layer: Linear, added: jax.Array) -> jax.Array:
    """Adds a flat `[rows, outputs]` term to a layer's outputs, in their shape and type."""
    return layer.outputs + added.reshape(layer.outputs.shape).astype(layer.outputs.dtype)


def _takes_plain_steps(learner: Learner) -> bool:
    """Tells whether the inner steps are plain gradient descent that needs no whole kernel."""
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
    """Finds the weights that are used in one matrix product and nowhere else.

    Returns the shape of the product's left operand for each, by name. A model may tie a kernel to
    another layer or transform it, which only its trace shows.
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
    """Tells whether `name` is the name of this layer's kernel, in a Flax box or not."""
    return f"{name}/".startswith(f"{layer}/kernel/")


@jax.custom_vjp
def _probe(outputs: jax.Array, inputs: jax.Array, probe: GradientFactors) -> jax.Array:
    """Returns `outputs` unchanged, and gives `probe` the pair `(inputs, errors)` as a gradient.

    The errors are the gradient at `outputs`. So `jax.grad` yields the two factors of a kernel's
    gradient, and never multiplies them.
    """
    return outputs


_probe.defvjp(
    lambda outputs, inputs, probe: (outputs, inputs),
    lambda inputs, errors: (errors, None, GradientFactors(inputs, errors)),
)
