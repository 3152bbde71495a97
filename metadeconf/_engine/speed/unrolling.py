"""How steps are grouped and compiled. It affects speed and memory only."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# Outer steps run in one compiled loop for this long. Each call maps its working memory afresh,
# which can cost a fifth of a step; a progress bar and Ctrl-C need the call to end soon.
SECONDS_PER_DISPATCH = 2.0
# Numbers of fast weights. Below the first, nothing is worth a longer compilation.
_SMALL, _LARGE = 1_000, 10_000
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
    weights: int,
    remat: bool,
) -> tuple[Any, Any, Any]:
    """Advances `(fast weights, optimizer state)`, to be differentiated in that many `weights`.

    Returns the last fast weights, a stack of `observe(fast, step)` after each step, and a stack of
    what else `advance` returned.
    """
    # In a small network, starting an operation takes as long as its arithmetic. So its steps are
    # unrolled, and observed all at once.
    small = not remat and _SMALL <= weights < _LARGE and 0 < steps <= _MOST_UNROLLED_STEPS

    def one_step(carry: Any, step: Any) -> Any:
        carry, measured = advance(carry, step)
        return carry, (carry[0] if small else observe(carry[0], step), measured)

    if remat or weights >= _LARGE:
        policy = None if remat else _is_worth_keeping
        one_step = jax.checkpoint(one_step, prevent_cse=False, policy=policy)
    numbers = jnp.arange(steps)
    (fast, _), (stack, measured) = jax.lax.scan(one_step, first, numbers, unroll=small)
    return fast, jax.vmap(observe)(stack, numbers) if small else stack, measured


def _is_worth_keeping(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name not in _CHEAP
