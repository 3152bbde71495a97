"""Meta-learning in JAX that detects and cures task memorization."""

import importlib
from typing import TYPE_CHECKING, Any

# A program can raise and catch these without importing JAX.
from metadeconf.base.errors import DivergenceError as DivergenceError
from metadeconf.base.errors import InputError as InputError

if TYPE_CHECKING:
    from metadeconf._api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The library is imported when it is first used, so that `metadeconf --help` need not wait."""
    if name in ("auto", "tools"):  # These load without JAX, which the rest would import.
        return importlib.import_module(f"metadeconf.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module("metadeconf._api")
        globals().update({public: getattr(api, public) for public in ("__all__", *api.__all__)})
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *globals()})
