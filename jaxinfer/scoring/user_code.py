"""Importing a user's scorer, extractor or task, which a config names as `[folder/]module:name`."""

import functools
import hashlib
import importlib
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from jaxinfer.utils.errors import brief, first_line

_WHERE_TO_PUT_IT = (
    "put the module beside the config that you run, in the working directory or on PYTHONPATH, or "
    "name it as FOLDER/FILE.py:NAME"
)


class CodeName(NamedTuple):
    folder: str  # It is empty for a module on Python's path.
    module: str
    attribute: str

    @classmethod
    def parse(cls, text: str) -> "CodeName":
        path, _, attribute = text.rpartition(":")
        folder, _, module = path.removesuffix(".py").rpartition("/")
        return cls(folder, module, attribute)

    def __str__(self) -> str:
        return f"{self.folder}{'/' if self.folder else ''}{self.module}:{self.attribute}"

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def is_in(self, folder: Path) -> bool:
        path = folder / self.module.replace(".", "/")
        return path.with_name(f"{path.name}.py").is_file() or (path / "__init__.py").is_file()


def is_code(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and ":" in value


def located(text: str, folders: Sequence[Path]) -> str:
    """Adds the first of these folders that has the module. Without one, it is left to the path."""
    name = CodeName.parse(text)
    # A manifest from another machine names a folder that is not here, so that one is optional.
    names = [name.folder, ""] if Path(name.folder).is_absolute() else [name.folder]
    places = (folder / within for within in names for folder in folders)
    found = next((str(place.absolute()) for place in places if name.is_in(place)), names[-1])
    return str(name._replace(folder=found))


@functools.cache
def import_code(text: str) -> Any:
    name = CodeName.parse(text)
    if name.folder and name.folder not in sys.path:
        sys.path.insert(0, name.folder)
        importlib.invalidate_caches()
    # Cached bytecode can outlive a quick edit, and the hash would then be of code that never ran.
    wrote_no_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        module = importlib.import_module(name.module)
        if name.folder and not _is_from(name.package, name.folder):
            raise ImportError(f"{module} has that name already, so rename your file")
        return pkgutil.resolve_name(f"{name.module}:{name.attribute}")
    except Exception as error:  # Importing runs the user's module, which may raise anything.
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == name.package
        hint = f"; {_WHERE_TO_PUT_IT}" if is_missing else ""
        raise ValueError(
            f"cannot import {brief(str(name._replace(folder='')))} "
            f"({type(error).__name__}: {first_line(error)}){hint}"
        ) from error
    finally:
        sys.dont_write_bytecode = wrote_no_bytecode


def source_hashes(texts: Iterable[str]) -> dict[str, str]:
    """Imports the code, and hashes its modules and those that it imported from beside itself."""
    hashes = {}
    for text in texts:
        import_code(text)
        name = CodeName.parse(text)
        for module_name, module in sorted(sys.modules.items()):
            package = module_name.partition(".")[0]
            is_sibling = name.folder and package != "jaxinfer" and _is_from(package, name.folder)
            if (package == name.package or is_sibling) and (path := _file_of(module)).is_file():
                hashes[module_name] = hashlib.sha256(path.read_bytes()).hexdigest()
    return hashes


def _is_from(package: str, folder: str) -> bool:
    module = sys.modules.get(package)
    place = Path(folder, package).absolute()
    folders = vars(module).get("__path__", ()) if module else ()
    return _file_of(module) == place.with_name(f"{package}.py") or str(place) in folders


def _file_of(module: object) -> Path:
    # A lazy module may import something for any attribute that is asked of it.
    return Path(getattr(module, "__dict__", {}).get("__file__") or "")
