"""Checks the hooks of backbones, regularizers and heads, so that an error names the one at fault.

The checks of what a hook returns run while tracing, and cost nothing in a compiled program.
"""

import difflib
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import Rows
from metadeconf.base.errors import InputError, require
from metadeconf.base.head import Head, LinearHead
from metadeconf.base.learner import Learner
from metadeconf.base.objectives import RULED_OUT, Classification, Objective
from metadeconf.base.parts import Backbone, Part, Regularizer
from metadeconf.base.predictive import Gaussians
from metadeconf.base.weight_names import HEAD

# A method whose name is this similar to a hook's, by difflib's ratio, counts as a misspelling. It
# is a rule of thumb, which allows about one wrong letter in ten.
_MISSPELT_SIMILARITY = 0.9


def check_hook_names(part: Part) -> None:
    """Refuses a part with a field that hides a hook, or a method named almost like one."""
    base = Backbone if isinstance(part, Backbone) else Regularizer
    hooks = [name for name, _ in inspect.getmembers(base, inspect.isfunction)]
    for hook in hooks:
        require(
            callable(getattr(part, hook)),
            f"{part.name} has a field named as the hook {hook}; rename it.",
        )
    for name, _ in inspect.getmembers(type(part), inspect.isfunction):
        if name not in hooks and not name.startswith("_"):
            for hook in difflib.get_close_matches(name, hooks, 1, _MISSPELT_SIMILARITY):
                raise InputError(f"{part.name} has a method {name}; did you mean the hook {hook}?")


def check_absent_classes(objective: Objective, scores: Any, rows: Rows) -> None:
    """Refuses a loss or metric that the stand-in logit of an absent class would swamp."""
    if rows.classes is None or objective.calls_model or type(objective) is Classification:
        return
    # Doubling the stand-in logit must change neither the loss nor the metric.
    with jax.ensure_compile_time_eval():
        y = jnp.zeros(rows.y.shape).at[..., 0].set(1)
        probe = Rows(None, y, jnp.ones(len(y), bool))
        first, second = (
            objective.score(
                jnp.zeros(scores.shape).at[..., -1].set(logit), probe, lambda _: None, None
            )
            for logit in (RULED_OUT, 2 * RULED_OUT)
        )
        same = jnp.all(jnp.array(list(map(jnp.allclose, first, second))))
    require(
        isinstance(same, jax.core.Tracer) or same or not len(y),
        "The objective depends on the logits of classes that a task lacks, as label smoothing "
        f"does. They are {RULED_OUT:g}, so leave them out of it with a mask like scores > -1e8.",
    )


def check_solution(learner: Learner, solved: Any) -> None:
    """Checks that a backbone's `solve` returned a dict whose weights suit the head."""
    name = learner.backbone.name
    require(isinstance(solved, dict), f'{name}.solve must return {{"head": weights}}.')
    require(
        not isinstance(learner.head, LinearHead) or isinstance(solved.get(HEAD, {}), dict),
        f"{name} solves for weights that the linear head cannot take; set its `head` to a md.Head.",
    )


def check_head(head: Head, rows: int, grid: Any, predictive: Gaussians | None) -> None:
    """Checks the shapes of what a head's `predictive` returned, or else of its `apply`'s grid."""
    name = type(head).__name__
    if isinstance(predictive, tuple):
        shapes = [list(jnp.shape(array)) for array in predictive]
        expected = [shapes[1][1:2], [rows, *shapes[1][1:]], shapes[1][:2]]
        require(
            len(shapes[1]) == 3 and shapes == expected,
            f"{name}.predictive returned shapes {shapes}; expected [components], [{rows}, "
            f"components, targets] and [{rows}, components].",
        )
    elif predictive is None:
        require(
            jnp.ndim(grid) == 3 and len(grid) == rows,
            f"{name}.apply returned shape {list(jnp.shape(grid))}; expected [{rows}, M, N]. For "
            "plain scores, return scores[:, None].",
        )


def shaped_like(given: Any, result: Any, part: Part, hook: str) -> Any:
    """Returns a hook's `result`, after checking that it has the pytree structure of `given`."""
    if jax.tree.structure(result) != jax.tree.structure(given):  # type: ignore[operator]
        raise InputError(
            f"{part.name}.{hook} returned {type(result).__name__}; on every path, return what it "
            "was given or an altered copy."
        )
    return result


def loss_term(result: Any, part: Part, hook: str, shape: tuple[int, ...] = ()) -> Any:
    """Returns a hook's loss term, which must be a scalar or have the first axes of `shape`."""
    found = None if result is None else list(jnp.shape(result))
    expected = "a number for each row" if shape else "one number"
    require(
        found is not None and found == list(shape[: len(found)]),
        f"{part.name}.{hook} returned shape {found}; return {expected}.",
    )
    return result
