"""Reads pickles that hold only NumPy arrays and plain containers, and so cannot run code."""

import collections
import pickle
from typing import IO, Any

import numpy as np
from numpy._core import multiarray, numeric

import metadeconf as md
from experiments.datasets.sources import File, damaged
from metadeconf.tools import require


def _empty_array(*_: object) -> np.ndarray:
    """Stands in for NumPy's `_reconstruct`. The pickle then sets the array's contents."""
    return np.empty(0)


def _latin1(text: str, _: str) -> bytes:
    """Stands in for `_codecs.encode`, through which pickle protocols up to 2 write bytes."""
    return text.encode("latin1")


_ALLOWED = {
    ("numpy", "dtype"): np.dtype,
    # Only ever an argument of _reconstruct. The class itself could view bytes as objects.
    ("numpy", "ndarray"): None,
    ("numpy._core.multiarray", "_reconstruct"): _empty_array,
    ("numpy._core.multiarray", "scalar"): multiarray.scalar,  # type: ignore[attr-defined]
    ("numpy._core.numeric", "_frombuffer"): numeric._frombuffer,  # type: ignore[attr-defined]
    ("_codecs", "encode"): _latin1,
    ("builtins", "bytes"): lambda: b"",  # How those protocols write empty bytes.
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): collections.defaultdict,
    **{("builtins", kind.__name__): kind for kind in (dict, frozenset, list, set, tuple)},
}


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that refuses every class and function that is not in `_ALLOWED`."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        super().__init__(stream, encoding="latin1")  # Python 2's arrays need this.
        self._name = name

    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins"), name)
        require(
            key in _ALLOWED,
            f"{self._name} asks for {module}.{name}. Only NumPy arrays and plain containers are "
            "loaded, since anything else could run code.",
        )
        return _ALLOWED[key]


def read_pickle(file: File) -> Any:
    """Reads a pickle, or the object that `np.save` wrapped in a `.npy` file."""
    with file.open() as stream:
        try:
            wrapped = file.path.lower().endswith(".npy")
            if wrapped:
                np.lib.format.read_magic(stream)
                *_, dtype = np.lib.format.read_array_header_1_0(stream)
                require(dtype.hasobject, f"{file.name} holds a plain array, not a pickled object.")
            content = _PlainUnpickler(stream, file.name).load()
            return content.item() if wrapped else content
        except md.InputError:
            raise
        except Exception as error:  # Damaged bytes can make the unpickler raise any kind.
            raise damaged(file.name, error) from error


def entries(file: File, content: Any, *keys: str) -> list[Any]:
    """Returns the values at `keys` in an unpickled dict, whose keys may be text or bytes."""
    named = {as_text(key): content[key] for key in content} if isinstance(content, dict) else {}
    require(set(keys) <= set(named), f"{file.name} is not a dict with {', '.join(keys)}.")
    return [named[key] for key in keys]


def as_text(name: object) -> str:
    """Returns a name as text. Python 2's pickles may hold it as bytes."""
    return name.decode("latin1") if isinstance(name, bytes) else str(name)


def as_array(file: File, what: str, value: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    """Checks that `value` holds finite numbers of `shape`, in which None is any size but 0."""
    expected = f"[{', '.join('any' if size is None else str(size) for size in shape)}]"
    try:
        array = np.asarray(value)
    except ValueError:
        raise md.InputError(f"The {what} in {file.name} are ragged; expected {expected}.") from None
    require(
        array.ndim == len(shape)
        and array.size
        and all(wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True)),
        f"The {what} in {file.name} have the shape {list(array.shape)}; expected {expected}.",
    )
    require(
        array.dtype.kind in "biuf" and np.isfinite([array.min(), array.max()]).all(),
        f"The {what} in {file.name} are not all finite numbers.",
    )
    return array


def as_pixels(file: File, value: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    """Checks that `value` holds images of `shape` from 0 to 255, and returns them as uint8."""
    images = as_array(file, "images", value, shape)
    require(
        images.dtype == np.uint8 or (images.min() >= 0 and 1 < images.max() <= 255),
        f"The images in {file.name} run from {images.min():g} to {images.max():g}, not 0 to 255.",
    )
    return images.astype(np.uint8, copy=False)
