"""Gives the meta-learned parameters public names, by which they are read, set and grouped."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from metadeconf.base.errors import require
from metadeconf.base.state import State
from metadeconf.base.weight_names import MODEL, boxes_by_name, by_name, is_under


def parameters(state: State) -> dict[str, jax.Array]:
    """Returns all that the outer loop learns, by name.

    A name starts with "model" and the model's own path, with "head", with "backbone", or with
    "regularizers" and the place in `learner.regularizers`. The rates of
    `InnerLoop(learn_rates=True)` are "rates" and a weight's name. Under `lora`, a layer has
    "lora/down" and "lora/up" in place of "kernel".

    Args:
        state: A state, or `state.replace(params=gradient)` to read a gradient by name.

    Returns:
        A dict from names to arrays.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> inner = md.InnerLoop(2, 0.5, learn_rates=True)
        >>> learner = md.learner(md.models.mlp((8,)), md.regression(), inner=inner)
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> md.parameters(state)["rates/model/Dense_0/kernel"].tolist()
        [0.5, 0.5]
    """
    require(isinstance(state, State), f"Expected a md.State, not a {type(state).__name__}.")
    return dict(zip(_names(state.params), jax.tree.leaves(state.params), strict=True))


def with_parameters(state: State, values: Mapping[str, Any]) -> State:
    """Returns a copy of a state in which some parameters have other values.

    Args:
        state: The state. Its optimizer's state stays as it is.
        values: New arrays of the same shapes, by the names that `parameters` gives. One that lies
            on no mesh is sharded as the old one was.

    Returns:
        A `State`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> state = md.with_parameters(state, {"head/kernel": np.full((3, 1), 1 / 3)})
        >>> round(md.evaluate(learner, state, md.Episodes(rows, rows), steps=0).mean, 6)
        0.0
    """
    named = parameters(state)
    for name, value in values.items():
        require(name in named, f"There is no parameter {name!r}; {_listed(named)}.")
        require(
            jnp.shape(value) == named[name].shape,
            f"{name} has shape {list(named[name].shape)}, and not {list(jnp.shape(value))}.",
        )
        old, new = named[name], jnp.asarray(value, named[name].dtype)
        named[name] = (
            jax.device_put(new, old.sharding)
            if _is_on_mesh(old) and not _is_on_mesh(value)
            else new
        )
    return state.replace(
        params=jax.tree.unflatten(jax.tree.structure(state.params), named.values())
    )


def optimizer_groups(
    groups: Mapping[str, optax.GradientTransformation | None],
) -> optax.GradientTransformation:
    """Makes an outer optimizer that treats groups of parameters differently, or freezes some.

    A frozen parameter still adapts to each task, unless `InnerLoop(not_adapted=...)` names it too.

    Args:
        groups: An optimizer for each pattern, or None to freeze. A pattern is a name that
            `parameters` gives or its first parts, and `*` matches anything. The first match counts,
            and each parameter needs one, so end with "*" for the rest.

    Returns:
        An optax optimizer, which may be chained with others.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np, optax
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> optimizer = md.optimizer_groups({"model/Dense_0": None, "*": optax.adam(1e-3)})
        >>> learner = md.learner(md.models.mlp((8,)), md.regression(), optimizer=optimizer)
        >>> state = md.init(learner, key, episodes)
        >>> stepped, _ = md.meta_step(learner, state, key, episodes)
        >>> before, after = md.parameters(state), md.parameters(stepped)
        >>> [name for name in before if (before[name] != after[name]).any()]
        ['head/bias', 'head/kernel']
    """
    for pattern, optimizer in groups.items():
        require(
            optimizer is None or hasattr(optimizer, "update"),
            f"The group {pattern!r} has {optimizer!r}; give an optax optimizer, or None to freeze.",
        )
    patterns = list(groups)

    def labels(params: Any) -> Any:
        names = _names(params)
        chosen = [
            next((pattern for pattern in patterns if is_under(name, [pattern])), None)
            for name in names
        ]
        for pattern in patterns:
            require(
                pattern in chosen or pattern == "*",
                f"No parameter falls into the group {pattern!r}; {_listed(names)}.",
            )
        for name, group in zip(names, chosen, strict=True):
            require(group, f'No group has {name}; add a last group "*" for the rest.')
        return jax.tree.unflatten(jax.tree.structure(params), chosen)

    optimizers = {pattern: groups[pattern] or optax.set_to_zero() for pattern in patterns}
    return optax.partition(optimizers, labels)


def _is_on_mesh(array: Any) -> bool:
    """Tells whether an array has a sharding on a device mesh."""
    return isinstance(getattr(array, "sharding", None), NamedSharding)


def _names(params: Any) -> list[str]:
    """Returns the public name of each leaf, in the order of the tree's leaves."""

    def public(name: str) -> str:
        field, _, rest = name.partition("/")
        if field == "parts":
            place, slash, path = rest.partition("/")
            part = f"regularizers/{int(place) - 1}" if int(place) else "backbone"
            return part + slash + path
        return rest if field == "weights" else name

    # NNX and annotated Linen weights lie in boxes, whose one field is no part of the model's path.
    model = params["weights"][MODEL]
    # Under LoRA, the model's weights are a flat dict whose keys are whole paths.
    lora_names = [key for key in model if "/" in str(key)] if isinstance(model, dict) else []
    boxed = (*(f"{name}/value" for name in boxes_by_name(params["weights"])), *lora_names)
    return [
        public(name.removesuffix("/value") if name.endswith(boxed) else name)
        for name in by_name(params)
    ]


def _listed(names: Any) -> str:
    """Returns a phrase for error messages that lists the modules which hold these parameters."""
    modules = dict.fromkeys("/".join(name.split("/")[:2]) for name in names)
    return f"the parameters are under {', '.join(modules)}"
