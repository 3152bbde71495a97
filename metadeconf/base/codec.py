"""Turns frozen dataclasses into plain values and arrays, and back. Decoding runs no stored code."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from metadeconf.base.errors import require

Node = TypeVar("Node")
# The dict keys that mark an encoded `Stored` object and an encoded tuple.
_CLASS, _TUPLE = "stored class", "stored tuple"
# The metadata of a field that is never stored, such as one that holds training rows.
TRANSIENT = {"transient": True}
# Every subclass of `Stored` that has been imported, by name.
_CLASSES: dict[str, type] = {}


class Stored:
    """The base of a dataclass that can be stored.

    Every field is written, also one that has its default, so a stored object never changes when a
    default does. The class is found again by its name, among those that have been imported.
    """

    def __init_subclass__(cls) -> None:
        module = _CLASSES.get(cls.__name__, cls).__module__
        require(
            module == cls.__module__ or not module.startswith("metadeconf."),
            f"{module} already has a class named {cls.__name__}; give yours another name.",
        )
        _CLASSES[cls.__name__] = cls


def encode(value: Any) -> Any:
    """Returns nested dicts and lists whose leaves are numbers, text, None and arrays."""
    if isinstance(value, Stored):
        fields = [field.name for field in _fields(value) if field.metadata != TRANSIENT]
        return {_CLASS: type(value).__name__} | {
            name: encode(getattr(value, name)) for name in fields
        }
    if isinstance(value, tuple):
        return {_TUPLE: list(map(encode, value))}
    return _map_items(encode, value)


def decode(plain: Any) -> Any:
    """Undoes `encode`."""
    value = _map_items(decode, plain)
    if isinstance(value, dict) and _TUPLE in value:
        return tuple(value[_TUPLE])
    if isinstance(value, dict) and _CLASS in value:
        name = value.pop(_CLASS)
        require(
            name in _CLASSES,
            f"The stored model uses the class {name}, which is no part of metadeconf; import the "
            "module that defines it first.",
        )
        return _CLASSES[name](**value)
    return value


def replace_all(tree: Node, kind: type, change: Callable[[Any], Any]) -> Node:
    """Returns a copy of `tree` in which `change` has been applied to each instance of `kind`."""

    def visit(value: Any) -> Any:
        if isinstance(value, kind):
            return change(value)
        if not isinstance(value, Stored):
            return _map_items(visit, value)
        fields = {field.name: visit(getattr(value, field.name)) for field in _fields(value)}
        return type(value)(**fields)

    return visit(tree)


def find_all(tree: Any, kind: type[Node]) -> list[Node]:
    """Returns the instances of `kind` in a tree."""
    found: list[Node] = []
    replace_all(tree, kind, found.append)
    return found


def _fields(value: Any) -> tuple[dataclasses.Field[Any], ...]:
    """Calls `dataclasses.fields` on a value that the type checker does not know as a dataclass."""
    return dataclasses.fields(value)


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to a dict's values or a list's items. Other values stay as they are."""
    if isinstance(value, dict):
        return {key: function(item) for key, item in value.items()}
    return list(map(function, value)) if isinstance(value, list) else value
