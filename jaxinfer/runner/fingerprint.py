"""A hash of everything that tracing a function could read, made without tracing it.

It follows the function's closure and the globals that its code names, through all of our code. So
it changes with a setting, a constant that was patched, or a tuning in effect. Libraries are known
by name, and their versions are for the caller to add. Anyone else's code could read anything, and
so has no fingerprint.
"""

import contextvars
import dataclasses
import enum
import functools
import hashlib
import logging
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pallas_kernels
from jaxinfer.utils import IMPORTED_AT_NS

OUR_FOLDERS = (Path(__file__).parent.parent, Path(pallas_kernels.__file__).parent)
OUR_PACKAGES = {"jaxinfer", "pallas_kernels"}
LIBRARIES = {"jax", "jaxlib", "jaxtyping", "flax", "ml_dtypes", "numpy", "pydantic"}

_OUR_PREFIXES = tuple(f"{folder}{os.sep}" for folder in OUR_FOLDERS)
_KNOWN_PACKAGES = (LIBRARIES | sys.stdlib_module_names) - {"__main__", "unittest"}
# These are told apart by their `repr`.
_PLAIN = (
    types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, slice, Path,
    np.dtype, np.generic, re.Pattern, PartitionSpec,
)  # fmt: skip
# These cannot change what is traced.
_INERT = (logging.Logger, types.UnionType, types.GenericAlias)


class _UnknownError(Exception):
    """A value is not ours, not a library's, and not plain data."""


def fingerprint(value: Any) -> str | None:
    walk = _Walk()
    try:
        walk.add(value)
    except _UnknownError as error:
        logging.getLogger(__name__).debug("no fingerprint, because of %s", error)
        return None
    return hashlib.sha256(ascii(walk.words).encode()).hexdigest()


def source_digest() -> str | None:
    """A hash of our source files, or None if one has changed since they were imported."""
    try:
        digest, paths = _read_source()
        is_current = all(os.stat(path).st_ctime_ns < IMPORTED_AT_NS for path in paths)
    except OSError:
        return None
    return digest if paths and is_current else None


@functools.cache
def _read_source() -> tuple[str, list[Path]]:
    paths = [path for folder in OUR_FOLDERS for path in sorted(folder.rglob("*.py"))]
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in paths]
    return hashlib.sha256(b"".join(digests)).hexdigest(), paths


class _Walk:
    """Spells out a value, and all that it refers to, as a flat list of words."""

    def __init__(self) -> None:
        self.words: list[object] = []
        # Code refers to itself in circles, so each function and class is spelled out only once.
        self._numbers: dict[Any, int] = {}

    def add(self, value: Any) -> None:
        if isinstance(value, enum.Enum):
            self.words.append(repr(value))
        elif isinstance(value, _PLAIN):
            self.words.append(value)
        elif isinstance(value, types.FunctionType | type):
            self._add_once(value)
        elif isinstance(value, tuple | list):
            self._add_all(type(value), *value)
        elif isinstance(value, Mapping):
            self._add_all("mapping", *value.items())
        elif isinstance(value, set | frozenset):
            self._add_all("set", *sorted(value, key=repr))
        elif _package_of(type(value)) in OUR_PACKAGES:
            self._add_all(type(value), _fields_of(value))
        else:
            self._add_all(type(value), *_parts_of(value))

    def _add_all(self, *values: Any) -> None:
        self.words.append(("length", len(values)))
        for value in values:
            self.add(value)

    def _add_once(self, code: types.FunctionType | type) -> None:
        is_new = code not in self._numbers
        self.words.append(("code", self._numbers.setdefault(code, len(self._numbers))))
        if not is_new:
            return
        self.words.append((code.__module__, code.__qualname__))
        if isinstance(code, type):
            self._add_class(code)
        elif _is_ours(code):
            self._add_function(code)
        elif _is_from_library(code) and hasattr(code, "__wrapped__"):
            self.add(code.__wrapped__)
        elif not _is_from_library(code) or "<locals>" in code.__qualname__:
            raise _UnknownError(code)

    def _add_class(self, kind: type) -> None:
        if _package_of(kind) in OUR_PACKAGES:
            members = {name: own for name, own in vars(kind).items() if _is_written(name, own)}
            self._add_all(kind.__bases__, members)
        elif _package_of(kind) not in _KNOWN_PACKAGES:
            raise _UnknownError(kind)

    def _add_function(self, function: types.FunctionType) -> None:
        digest, names = _describe_code(function.__code__)
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        self._add_all(digest, function.__defaults__, function.__kwdefaults__, closure)
        # A module that the function imports itself can have been changed only if it is loaded.
        imported = {name: sys.modules.get(name) for name in names if "." in name}
        for scope in (function.__globals__, imported):
            self._add_named(scope, names, visited=set())

    def _add_named(self, scope: Mapping[str, Any], names: Iterable[str], visited: set[str]) -> None:
        """The names may be globals, or attributes of our modules among those."""
        for name in filter(scope.__contains__, names):
            value = scope[name]
            if not _is_our_module(value):
                self._add_all(name, value)
                _require_unpatched(value, names)
            elif value.__name__ not in visited:
                self._add_named(vars(value), names, visited | {value.__name__})


def _require_unpatched(value: Any, names: Iterable[str]) -> None:
    """Quantization tools, for example, put functions of their own into JAX's modules."""
    if not isinstance(value, types.ModuleType):
        return
    for member in map(vars(value).get, names):
        member = member.func if isinstance(member, functools.partial) else member
        if isinstance(member, types.ModuleType):
            if member.__name__.startswith(f"{value.__name__}."):
                _require_unpatched(member, names)
        elif isinstance(member, types.FunctionType):
            if not _is_from_library(member):
                raise _UnknownError(member)
        elif callable(member) and _package_of(type(member)) not in _KNOWN_PACKAGES:
            raise _UnknownError(member)


def _parts_of(value: Any) -> tuple[Any, ...]:
    """What tells apart the objects of a library's class."""
    match value:
        case functools.partial():
            return value.func, value.args, value.keywords
        case types.MethodType():
            return value.__func__, value.__self__
        case property():
            return (value.fget,)
        case functools.cached_property():
            return (value.func,)
        case contextvars.ContextVar():
            return (value.get(None),)
        case types.ModuleType() if value.__name__.partition(".")[0] in _KNOWN_PACKAGES:
            return (value.__name__,)
        case types.BuiltinFunctionType() if isinstance(value.__self__, types.ModuleType):
            return value.__self__, value.__name__
        case np.ndarray() if not value.dtype.hasobject:
            return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
        case Mesh():
            ids = [device.id for device in value.devices.flat]
            return ids, value.shape, value.axis_types
        case NamedSharding():
            return value.mesh, value.spec, value.memory_kind
        case jax.tree_util.PyTreeDef():
            return value.node_data(), value.children()
        case jax.numpy.ufunc() | np.ufunc():
            return (repr(value),)
    if hasattr(value, "__wrapped__"):
        return (value.__wrapped__,)
    if isinstance(value, _INERT) or _package_of(type(value)) == "typing":
        return ()
    raise _UnknownError(type(value))


@functools.cache
def _describe_code(code: types.CodeType) -> tuple[str | None, tuple[str, ...]]:
    """Returns a hash of the code, and the names that it and the functions inside it use."""
    inner = [_describe_code(own) for own in code.co_consts if isinstance(own, types.CodeType)]
    constants = [own for own in code.co_consts if not isinstance(own, types.CodeType)]
    names = {*code.co_names, *(name for _, own_names in inner for name in own_names)}
    return fingerprint((code.co_code, code.co_names, constants, inner)), tuple(sorted(names))


def _fields_of(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):  # Its `vars` would also have its cached properties.
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value)


def _is_written(name: str, member: Any) -> bool:
    """Leaves out the members that `dataclass`, `NamedTuple` and their like add to a class."""
    function = getattr(member, "__func__", member)
    if isinstance(function, types.FunctionType):
        is_generated = name.startswith("__") and function.__code__.co_filename == "<string>"
        return not is_generated and (not _is_from_library(function) or _wraps_ours(function))
    is_property = isinstance(member, property | functools.cached_property)
    is_data = isinstance(member, (*_PLAIN, tuple, frozenset)) or callable(member)
    return is_property or (is_data and not name.startswith("_"))


def _wraps_ours(function: types.FunctionType) -> bool:
    wrapped = getattr(function, "__wrapped__", None)
    return isinstance(wrapped, types.FunctionType) and _is_ours(wrapped)


def _is_ours(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_OUR_PREFIXES)


def _is_from_library(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] in _KNOWN_PACKAGES


def _is_our_module(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    return is_module and value.__name__.partition(".")[0] in OUR_PACKAGES


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
