"""How steps are grouped and compiled. It affects speed and memory only."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# Outer steps run in one compiled loop for this long. It is a compromise: each call maps its working
# memory afresh, which can cost a fifth of a step, but a progress bar and Ctrl-C need short calls.
SECONDS_PER_DISPATCH = 2.0
# Numbers of fast weights, as round limits from timings on a CPU. Between the two, the inner steps
# are unrolled. From _LARGE on, the backward pass recomputes cheap operations. Below _SMALL, neither
# is worth the longer compilation.
_SMALL, _LARGE = 1_000, 10_000
# A rule of thumb, since the time to compile grows with each step that is unrolled.
_MOST_UNROLLED_STEPS = 8
# The backward pass can redo these in less time than it takes to store and fetch their results.
_CHEAP = frozenset(
    {"add", "add_any", "sub", "neg", "mul", "div", "square", "integer_pow", "max", "min"}
    | {"eq", "gt", "lt", "ge", "le", "select_n", "custom_jvp_call", "stop_gradient"}
    | {
        "convert_element_type",
        "broadcast_in_dim",
        "reshape",
        "squeeze",
        "transpose",
        "slice",
        "pad",
    }
)


def scan_steps(
    advance: Callable[[Any, Any], tuple[tuple[Any, Any], Any]],
    observe: Callable[[Any, Any], Any],
    first: tuple[Any, Any],
    steps: int,
    weight_count: int,
    remat: bool,
) -> tuple[Any, Any, Any]:
    """Runs the inner steps in a `scan`, unrolled or checkpointed to suit the network's size.

    `advance` takes one step on the carry `(fast weights, state)`, which starts as `first`.
    `weight_count` is the number of fast weights, or 0 where no meta-gradient will be taken.

    Returns the last fast weights, a stack of `observe(fast, step)` after each step, and a stack of
    the second result of `advance`.
    """
    # In a small network, starting an operation takes as long as its arithmetic. So its steps are
    # unrolled, and observed all at once.
    small = not remat and _SMALL <= weight_count < _LARGE and 0 < steps <= _MOST_UNROLLED_STEPS

    def one_step(carry: Any, step: Any) -> Any:
        carry, measured = advance(carry, step)
        return carry, (carry[0] if small else observe(carry[0], step), measured)

    if remat or weight_count >= _LARGE:
        policy = None if remat else _is_worth_keeping
        one_step = jax.checkpoint(one_step, prevent_cse=False, policy=policy)
    numbers = jnp.arange(steps)
    (fast, _), (stack, measured) = jax.lax.scan(one_step, first, numbers, unroll=small)
    return fast, jax.vmap(observe)(stack, numbers) if small else stack, measured


def _is_worth_keeping(primitive: Any, *_: Any, **__: Any) -> bool:
    """The checkpoint policy: keeps each result for the backward pass, unless it is cheap."""
    return primitive.name not in _CHEAP
