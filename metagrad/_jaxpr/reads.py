"""List the Python objects that a function can read, to notice when one has been replaced."""

import functools
import gc
import operator
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

_MOST_OBJECTS = 20_000
_HASHED_BYTES = 2**16  # of a NumPy array, which can be written in place
# Their globals and classes hold no setting of a user's.
_LIBRARIES = {"chex", "equinox", "flax", "metagrad", "optax", *sys.stdlib_module_names}
# Nor do their objects, which keep caches that change with every call.
_OPAQUE = {"jax", "jaxlib", "logging", "numpy", "tokenizers", "torch", "transformers", "weakref"}
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CACHE = type(functools.cache(print))


class Reads:
    """What can be reached from `roots` now, through closures, globals, containers and objects."""

    def __init__(self, roots: Any) -> None:
        self._objects: list[Any] = []  # held, so that no `id` is used again
        self._checksum, seen, pending = 0, set(), [roots]
        while pending and len(self._objects) < _MOST_OBJECTS:
            self._objects.append(value := pending.pop())
            if type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                pending += _parts(value)
                if type(value) is np.ndarray and value.nbytes <= _HASHED_BYTES:
                    self._checksum = zlib.crc32(value.tobytes(), self._checksum)
        self._is_whole = not pending

    def is_same(self, other: "Reads") -> bool:
        """Whether both are known to have found the very same objects."""
        sizes = [(len(x._objects), x._checksum) for x in (self, other)]
        is_alike = self._is_whole and other._is_whole and sizes[0] == sizes[1]
        return is_alike and all(map(operator.is_, self._objects, other._objects))


class Reader:
    """An object of ours with caches. Only its `roots` count."""

    roots: Any


def _parts(value: Any) -> Iterable[Any]:
    kind: Any = type(value)
    if kind is types.FunctionType:
        own = [value.__closure__, value.__defaults__, value.__kwdefaults__, *vars(value).values()]
        is_users = _is_users(value.__globals__.get("__name__"))
        return [*own, *_named(value.__globals__, _names(value.__code__))] if is_users else own
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value.__module__) else ()
    if issubclass(kind, Reader):
        return [value.roots]
    if issubclass(kind, jax.Array | jax.core.Tracer | np.ndarray):
        return ()
    if kind is types.ModuleType and _is_users(value.__name__):  # in a closure or an object
        own = [x for name, x in vars(value).items() if not name.startswith("__")]
        return [x for x in own if not isinstance(x, types.ModuleType)]
    if _is_opaque(kind):
        return [getattr(value, "__dict__", {}).get("__wrapped__")]
    return gc.get_referents(value)


def _named(scope: dict[str, Any], names: tuple[str, ...], depth: int = 2) -> Iterator[Any]:
    """The globals with these names, also within a user's modules."""
    for value in (scope[name] for name in names if name in scope):
        if not isinstance(value, types.ModuleType):
            yield value
        elif depth and _is_users(value.__name__):
            yield from _named(vars(value), names, depth - 1)


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return sum(inner, code.co_names)


@functools.lru_cache(maxsize=4096)
def _is_opaque(kind: type) -> bool:
    if issubclass(kind, functools.partial):
        return False
    is_machinery = issubclass(kind, (types.ModuleType, types.FrameType, types.CodeType, _CACHE))
    return is_machinery or any(_package(base.__module__) in _OPAQUE for base in kind.__mro__)


def _is_users(module: Any) -> bool:
    return (package := _package(module)) not in _LIBRARIES and package not in _OPAQUE


def _package(module: Any) -> str:
    return str(module).partition(".")[0]
