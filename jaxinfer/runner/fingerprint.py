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
import inspect
import logging
import re
import reprlib
import sys
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinfer.runner.code_origin import GENERATED, is_from_library, is_ours

logger = logging.getLogger(__name__)

# These are told apart by their `repr`.
_PLAIN = (
    types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, slice, Path,
    np.dtype, np.generic, re.Pattern, PartitionSpec,
)  # fmt: skip
# These cannot change what is traced.
_INERT = (logging.Logger, reprlib.Repr, types.UnionType, types.GenericAlias)

# What a patch usually puts in the place of a library's function.
_REPLACEMENTS = (types.FunctionType, types.MethodType, functools.partial)


class _UnknownError(Exception):
    """A value is not ours, not a library's, and not plain data."""


def fingerprint(value: Any) -> str | None:
    walk = _Walk()
    try:
        walk.add(value)
    except _UnknownError as error:
        logger.debug("no fingerprint, because of %s", error)
        return None
    return hashlib.sha256(ascii(walk.words).encode()).hexdigest()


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
        elif isinstance(value, types.ModuleType):
            self._add_library_module(value, names=())
        elif is_ours(type(value)) or dataclasses.is_dataclass(value):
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
        if not is_ours(code):
            self._add_library_code(code)
        elif isinstance(code, type):
            members = {name: item for name, item in vars(code).items() if _is_written(name, item)}
            self._add_all(code.__bases__, members)
        else:
            self._add_function(code)

    def _add_library_code(self, code: types.FunctionType | type) -> None:
        """A function that a library has made, as `vmap` does, also has its plain parameters."""
        if not is_from_library(code):
            raise _UnknownError(code)
        if isinstance(code, types.FunctionType):
            closure = _closure_of(code)
            self._add_all(code.__code__.co_qualname, *filter(_is_plain, closure))
            functions = (item for item in closure if isinstance(item, types.FunctionType))
            self._add_all(getattr(code, "__wrapped__", None), *functions)

    def _add_library_module(self, module: types.ModuleType, names: Iterable[str]) -> None:
        """Its functions count too, since quantization tools and debuggers replace them."""
        if not is_from_library(module):
            raise _UnknownError(module)
        self.words.append(module.__name__)
        for name in filter(vars(module).__contains__, names):
            member = vars(module)[name]
            if isinstance(member, types.ModuleType):
                if member.__name__.startswith(f"{module.__name__}."):
                    self._add_library_module(member, names)
            elif isinstance(member, (type, *_REPLACEMENTS)) or hasattr(member, "__wrapped__"):
                self._add_all(name, member)
            elif callable(member):
                self._add_all(name, type(member), str(getattr(member, "__name__", None)))

    def _add_function(self, function: types.FunctionType) -> None:
        digest, names = _describe_code(function.__code__)
        defaults = function.__defaults__, function.__kwdefaults__
        self._add_all(digest, defaults, _closure_of(function))
        # A module that the function imports itself can have been changed only if it is loaded.
        loaded = (name for name in names if "." in name and name in sys.modules)
        imported = {name: sys.modules[name] for name in loaded}
        for scope in (function.__globals__, imported):
            self._add_named(scope, names, visited=set())

    def _add_named(self, scope: Mapping[str, Any], names: Iterable[str], visited: set[str]) -> None:
        """The names may be globals, or attributes of our modules among those."""
        for name in filter(scope.__contains__, names):
            value = scope[name]
            if not isinstance(value, types.ModuleType):
                self._add_all(name, value)
            elif not is_ours(value):
                self._add_library_module(value, names)
            elif value.__name__ not in visited:
                self._add_named(vars(value), names, visited | {value.__name__})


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
        case types.BuiltinFunctionType() if isinstance(value.__self__, types.ModuleType):
            return value.__self__, value.__name__
        case np.ndarray() if not value.dtype.hasobject:
            return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
        case Primitive():
            return (value.name,)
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
    if isinstance(value, _INERT) or type(value).__module__ == "typing":
        return ()
    raise _UnknownError(type(value))


@functools.cache
def _describe_code(code: types.CodeType) -> tuple[str | None, tuple[str, ...]]:
    """Returns a hash of the code, and the names that it and the functions inside it use."""
    inner = [_describe_code(item) for item in code.co_consts if isinstance(item, types.CodeType)]
    constants = [item for item in code.co_consts if not isinstance(item, types.CodeType)]
    names = {*code.co_names, *(name for _, inner_names in inner for name in inner_names)}
    return fingerprint((code.co_code, code.co_names, constants, inner)), tuple(sorted(names))


def _fields_of(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):  # Its `vars` would also have its cached properties.
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value)


def _is_written(name: str, member: Any) -> bool:
    """Leaves out the members that `dataclass`, `NamedTuple` and their like add to a class."""
    function = getattr(member, "__func__", member)
    if isinstance(function, types.FunctionType):
        is_generated = name.startswith("__") and function.__code__.co_filename == GENERATED
        inner = inspect.unwrap(function)
        is_added = is_from_library(function) and not (inner is not function and is_ours(inner))
        return not (is_generated or is_added)
    if isinstance(member, property | functools.cached_property):
        return True
    if name.startswith("_"):
        return not name.startswith("__") and _is_plain(member)
    return isinstance(member, (*_PLAIN, tuple, list, dict, set, frozenset)) or callable(member)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def _closure_of(function: types.FunctionType) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            contents.append(cell.cell_contents)
    return contents
