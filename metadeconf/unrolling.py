"""How the inner steps are compiled for the meta-gradient. It affects speed and memory only."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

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
    advance: Callable[[Any, Any], Any], first: Any, steps: int, weights: int, remat: bool
) -> Any:
    """`lax.scan` over the steps' numbers, to be differentiated in that many `weights`."""
    if remat or weights >= _LARGE:
        policy = None if remat else _is_worth_keeping
        advance = jax.checkpoint(advance, prevent_cse=False, policy=policy)
    # In a small network, a loop's copies take as long as a step's arithmetic.
    unroll = not remat and _SMALL <= weights < _LARGE and 0 < steps <= _MOST_UNROLLED_STEPS
    return jax.lax.scan(advance, first, jnp.arange(steps), unroll=unroll)


def _is_worth_keeping(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name not in _CHEAP
