"""The shapes of the data that a state was built for, and how they are stored."""

from typing import Any, NamedTuple

import jax
import numpy as np

from metadeconf.base.episodes import Rows, holds_pixels, is_array, is_float_array
from metadeconf.base.errors import InputError
from metadeconf.base.objectives import Objective
from metadeconf.base.weight_names import Named

_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple}


class Outline(NamedTuple):
    """A pytree's structure, and the shape and type that one row has in each of its arrays."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]

    @classmethod
    def of(cls, tree: Any, row_axes: int) -> "Outline":
        """Returns the outline of a pytree whose arrays start with `row_axes` axes of tasks or rows.

        uint8 images count as float32, since that is how the model gets them.
        """
        leaves, structure = jax.tree.flatten(tree)
        dtypes = (np.float32 if holds_pixels(leaf, row_axes) else leaf.dtype for leaf in leaves)
        names = tuple(jax.dtypes.canonicalize_dtype(dtype).name for dtype in dtypes)
        return cls(structure, tuple(tuple(leaf.shape[row_axes:]) for leaf in leaves), names)

    def zeros(self, *leading: int) -> Any:
        """Returns a pytree of zeros with this outline, and the `leading` axes in front."""
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return self.structure.unflatten(
            np.zeros((*leading, *shape), dtype) for shape, dtype in pairs
        )


class Signature(NamedTuple):
    """Describes the data that a state was built for.

    Attributes:
        inputs: The outline of the inputs.
        labels: The outline of the labels, or None in the plain case that a row has one class, or
            one number for each output.
        outputs: N, the number of scores for each label; 0 if only the model knows.
        label_axes: How many axes of tokens or pixels the labels have.
        earlier_layout: Whether the model's weights are arranged as in formats 1 and 2.
        narrow_weights: The name and type of each weight that the model holds in fewer bits than
            the state does. It follows from the learner, so it is not stored.
    """

    inputs: Outline
    labels: Outline | None
    outputs: int
    label_axes: int = 0
    earlier_layout: bool = False
    narrow_weights: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, objective: Objective, rows: Rows) -> "Signature":
        """Reads the signature of rows that have an axis of tasks."""
        y, outputs = rows.y, objective.ways or objective.outputs or 0
        has_targets = not objective.ways and (is_float_array(y) or not objective.takes_any_labels)
        label_axes = max(y.ndim - 2 - has_targets, 0) if is_array(y) else 0
        if has_targets and y.ndim > 2:
            outputs = outputs or y.shape[-1]
        plain = not (label_axes or objective.takes_any_labels)
        return cls(Outline.of(rows.x, 2), None if plain else Outline.of(y, 2), outputs, label_axes)

    @classmethod
    def plain(cls, row_shape: Any, dtype: str, outputs: int) -> "Signature":
        """Builds the signature of one array of inputs, and one label for each row."""
        return cls(Outline(jax.tree.structure(0), (tuple(row_shape),), (dtype,)), None, outputs)

    def as_plain(self) -> dict[str, Any] | None:
        """Returns the arguments of `plain`, or None if the inputs or labels are not that simple."""
        if self.labels or self.inputs.structure != jax.tree.structure(0):
            return None
        (row_shape,), (dtype,) = self.inputs.shapes, self.inputs.dtypes
        return {"row_shape": row_shape, "dtype": dtype, "outputs": self.outputs}

    def example(self, objective: Objective) -> Rows:
        """Returns a batch of one task with one row of zeros, for tracing shapes."""
        plain = np.zeros((1, 1), int) if objective.ways else np.zeros((1, 1, self.outputs))
        y = self.labels.zeros(1, 1) if self.labels else plain
        return Rows(self.inputs.zeros(1, 1), y, bins=np.zeros((1, 1), int))

    def narrowed(self, named: Named) -> Named:
        """Returns the `narrow_weights` among `named`, cast to the model's low-precision types."""
        return {
            name: named[name].astype(dtype) for name, dtype in self.narrow_weights if name in named
        }

    def to_dict(self) -> dict[str, Any]:
        """Returns the signature as values that JSON can hold."""
        inputs, labels = (
            outline and _describe_tree(outline.zeros()) for outline in (self.inputs, self.labels)
        )
        sizes = {"outputs": self.outputs, "label_axes": self.label_axes}
        return {"inputs": inputs, "labels": labels, **sizes}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Signature":
        """Undoes `to_dict`."""
        inputs, labels = (
            stored[name] and Outline.of(_tree_from_description(stored[name]), 0)
            for name in ("inputs", "labels")
        )
        return cls(inputs, labels, stored["outputs"], stored["label_axes"])


def _describe_tree(tree: Any) -> dict[str, Any]:
    """Describes a pytree's containers, shapes and types in values that JSON can hold.

    A custom container is only named, since rebuilding it would need the user's code.
    """
    if tree is None or is_array(tree):
        return {"kind": "none"} if tree is None else {"kind": tree.dtype.name, "shape": tree.shape}
    if type(tree) not in _CONTAINERS.values():
        return {"kind": "other", "name": type(tree).__name__}
    items = sorted(tree.items()) if isinstance(tree, dict) else enumerate(tree)
    if isinstance(tree, dict) and not all(type(key) in (str, int) for key in tree):
        return {"kind": "other", "name": "dict with unusual keys"}
    return {
        "kind": type(tree).__name__,
        "items": [(key, _describe_tree(item)) for key, item in items],
    }


def _tree_from_description(described: dict[str, Any]) -> Any:
    """Builds a pytree of zeros from what `_describe_tree` returned."""
    kind = described["kind"]
    if kind == "other":
        raise InputError(
            f"The state was built for data in a {described['name']}, which a file cannot name "
            "without running code; give an example batch, as in md.load(..., episodes=episodes)."
        )
    if kind not in _CONTAINERS:
        return None if kind == "none" else np.zeros(described["shape"], jax.numpy.dtype(kind))
    items = {key: _tree_from_description(item) for key, item in described["items"]}
    return items if kind == "dict" else _CONTAINERS[kind](items.values())
