"""JAX's persistent compilation cache, for what `program_store.py` does not keep."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache, config

from jaxinfer.utils.disk_cache import cache_root

_read_entry = compilation_cache.get_executable_and_time
_is_bypassed = ContextVar("bypasses_compilation_cache", default=False)


def use_compilation_cache() -> None:
    """Fills in only what the user has not set."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "xla"))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    compilation_cache.get_executable_and_time = _read_or_remove_entry


def local_cache_folder() -> Path | None:
    """The cache's folder, in which we keep files too. It is None if that is off, or in a bucket."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_local = folder and "://" not in folder and jax.config.values["jax_enable_compilation_cache"]
    return Path(folder) if is_local else None


@contextmanager
def bypassing_cache() -> Iterator[None]:
    """What this thread compiles meanwhile is neither read from the cache nor written to it."""
    compilation_cache.get_executable_and_time = _read_or_remove_entry
    token = _is_bypassed.set(True)
    try:
        with config.persistent_cache_min_compile_time_secs(math.inf):
            yield
    finally:
        _is_bypassed.reset(token)


def _read_or_remove_entry(cache_key: str, *arguments: Any, **options: Any) -> Any:
    """JAX compiles again when it cannot read an entry, but it never overwrites a file.

    An entry that a killed process left half written would therefore slow every later start.
    """
    if _is_bypassed.get():
        return None, None
    try:
        return _read_entry(cache_key, *arguments, **options)
    except Exception:
        with suppress(OSError):  # The folder may be read-only.
            Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()
        raise
