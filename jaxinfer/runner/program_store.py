"""Compiled programs on disk, so that a warm start neither compiles nor traces.

An executable is kept under a hash of its lowered code, and so outlives an edit of the source that
leaves that code as it was. A small entry under the program's fingerprint names its executables.

JAX's own cache cannot hold the executables, since one that it has loaded cannot be saved again.
"""

import functools
import hashlib
import importlib.metadata
import io
import logging
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from jaxinfer.runner.code_origin import LIBRARIES
from jaxinfer.runner.compilation_cache import bypassing_cache, local_cache_folder
from jaxinfer.runner.devices import describe_machine
from jaxinfer.runner.fingerprint import fingerprint
from jaxinfer.runner.pieces import Pieces
from jaxinfer.utils.disk_cache import CacheEntry
from jaxinfer.utils.source import source_digest

logger = logging.getLogger(__name__)


class _Reference(NamedTuple):
    """It names an executable, which knows only flat lists of arrays, and gives it its pytrees."""

    digest: str
    in_tree: Any
    out_tree: Any


class StoredProgram:
    """The place of one program in the store. It may be empty."""

    def __init__(self, cache: Path, traced: str, mesh: Mesh, options: dict[str, Any]) -> None:
        self._devices = list(mesh.devices.flat)
        self._environment = (
            sorted(options.items()),
            _settings_of_jax(),
            [device.id for device in self._devices],
            describe_machine(mesh),
            _versions(),
        )
        self.key = repr((traced, self._environment))
        self._entry = CacheEntry(cache / "programs", self.key)
        self._executables = cache / "executables"

    @classmethod
    def find(cls, description: Any, mesh: Mesh, options: dict[str, Any]) -> "StoredProgram | None":
        """`description` has a function and its arguments' types, and `options` are XLA's."""
        cache = local_cache_folder()
        # Hosts compile together, so none may skip that by itself.
        if not cache or jax.process_count() > 1:
            return None
        if jax.config.values["jax_compilation_cache_max_size"] != -1:  # Only JAX's cache evicts.
            return None
        if not (source := source_digest()) or not (traced := fingerprint(description)):
            return None
        return cls(cache, source + traced, mesh, options)

    def load(self) -> Pieces[jax.stages.Compiled] | None:
        if (content := self._entry.read()) is None:
            return None
        try:
            references, plan = _Unpickler(content, self._devices).load()
        except Exception as error:
            logger.debug("a stored program cannot be read: %r", error)
            return None
        loaded = list(filter(None, map(self._load_executable, references)))
        return Pieces(loaded, plan) if len(loaded) == len(references) else None

    def compile(self, lowered: Pieces[jax.stages.Lowered]) -> Pieces[jax.stages.Compiled]:
        """Compiles the pieces that are not stored yet, and stores the program."""
        references = list(map(self._reference_to, lowered.pieces))
        compiled = [
            self._load_executable(reference) or self._compile_executable(reference, piece)
            for reference, piece in zip(references, lowered.pieces, strict=True)
        ]
        if source_digest():  # Tracing may have imported a file that was edited meanwhile.
            _write(self._entry, lambda: _dump((references, lowered.plan)))
        return Pieces(compiled, lowered.plan)

    def _reference_to(self, lowered: Any) -> _Reference:
        # The code leaves out large constants, and does not say which of the arguments it takes.
        constants = fingerprint(list(map(np.asarray, getattr(lowered._lowering, "const_args", ()))))
        used = sorted(lowered._lowering.compile_args["kept_var_idx"])
        types = [(arg.shape, arg.dtype, arg.donated) for arg in jax.tree.leaves(lowered.args_info)]
        identity = repr((constants, used, types, self._environment)) + lowered.as_text()
        digest = hashlib.sha256(identity.encode()).hexdigest()
        return _Reference(digest, lowered.in_tree, lowered.out_tree)

    def _load_executable(self, reference: _Reference) -> jax.stages.Compiled | None:
        if (content := CacheEntry(self._executables, reference.digest).read()) is None:
            return None
        try:
            return serialize_executable.deserialize_and_load(
                content,
                reference.in_tree,
                reference.out_tree,
                self._devices[0].client,
                self._devices,
            )
        except Exception as error:  # Whatever the cause, compiling again puts it right.
            logger.debug("a stored program cannot be loaded: %r", error)
            return None

    def _compile_executable(
        self, reference: _Reference, lowered: jax.stages.Lowered
    ) -> jax.stages.Compiled:
        with bypassing_cache():
            compiled = lowered.compile()
        entry = CacheEntry(self._executables, reference.digest)
        _write(entry, lambda: serialize_executable.serialize(compiled)[0])
        return compiled


def _write(entry: CacheEntry, serialize: Callable[[], bytes]) -> None:
    try:
        entry.write(serialize())
    except Exception as error:  # An interpreted kernel calls back into Python, for example.
        logger.debug("a program cannot be stored: %r", error)


def _dump(value: Any) -> bytes:
    """A pytree may hold a mesh, whose devices are written as their ids."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            return item.id if isinstance(item, jax.Device) else None

    content = io.BytesIO()
    Pickler(content).dump(value)
    return content.getvalue()


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, devices: list[Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._devices = {device.id: device for device in devices}

    def persistent_load(self, device_id: int) -> Any:
        return self._devices[device_id]


def _settings_of_jax() -> list[tuple[str, Any]]:
    """Those of logging and of the cache itself change no program."""
    settings = sorted(jax.config.values.items())
    return [(name, value) for name, value in settings if not re.search("_log|_cache", name)]


@functools.cache
def _versions() -> list[str]:
    return [sys.version, *map(importlib.metadata.version, LIBRARIES)]
