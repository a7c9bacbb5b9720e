"""Whose code a function, a class or a module is: ours, a library's, or someone else's.

Files decide, since a user's module may have any name, such as `trace` or `random`.
"""

import functools
import importlib.util
import os
import sys
import types

from jaxinfer.utils.source import OUR_FOLDERS

LIBRARIES = ("flax", "jax", "jaxlib", "jaxtyping", "ml_dtypes", "numpy", "pydantic")
GENERATED = "<string>"  # The file name of methods that `dataclass` and `NamedTuple` write.

_OURS = tuple(f"{folder}{os.sep}" for folder in OUR_FOLDERS)
_STANDARD_LIBRARY = os.path.dirname(functools.__file__) + os.sep

Code = types.FunctionType | types.ModuleType | type


def is_ours(code: Code) -> bool:
    return _file_of(code).startswith(_OURS)


def is_from_library(code: Code) -> bool:
    """Whether it is Python's, or belongs to one of `LIBRARIES`."""
    if isinstance(code, type):
        return _is_library_class(code)
    return _is_library_file(_file_of(code))


@functools.cache
def _is_library_class(kind: type) -> bool:
    """A class's module is known only by its name, so its methods must bear that out."""
    if kind.__module__ == "unittest.mock":  # A mock stands for anything.
        return False
    methods = [item for item in vars(kind).values() if isinstance(item, types.FunctionType)]
    # The kernel interpreter replaces some methods of JAX's with ours.
    files = {_file_of(method) for method in methods if not is_ours(method)} - {GENERATED}
    is_compiled = not methods and not kind.__dictoffset__  # Such a class may name no real module.
    is_in_library = _is_library_file(_file_of(kind)) or (is_compiled and not _file_of(kind))
    return is_in_library and all(map(_is_library_file, files))


@functools.cache
def _is_library_file(path: str) -> bool:
    if path.startswith(_STANDARD_LIBRARY):
        # Installed packages may lie in that folder too.
        package = path.removeprefix(_STANDARD_LIBRARY).split(os.sep)[0].partition(".")[0]
        if package in sys.stdlib_module_names or package == "lib-dynload":
            return True
    return path.startswith(("<frozen", "<built-in", *_library_folders()))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, LIBRARIES))
    return tuple(path + os.sep for spec in specs for path in spec.submodule_search_locations or ())


def _file_of(code: Code | None) -> str:
    if isinstance(code, types.FunctionType):
        return code.__code__.co_filename
    if isinstance(code, type):
        return _file_of(sys.modules.get(code.__module__))
    if code and code.__name__ in sys.builtin_module_names:
        return "<built-in>"
    # A compiled submodule has no file of its own.
    if code and not getattr(code, "__file__", None):
        return _file_of(sys.modules.get(code.__name__.rpartition(".")[0]))
    return getattr(code, "__file__", "")
