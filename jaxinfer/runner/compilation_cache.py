"""JAX's persistent compilation cache, which keeps compiled steps between processes."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

_read_entry = compilation_cache.get_executable_and_time


def use_compilation_cache() -> None:
    """Fills in only what the user has not set."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "jaxinfer" / "xla"))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    compilation_cache.get_executable_and_time = _read_or_remove_entry


def _read_or_remove_entry(cache_key: str, *arguments: Any, **options: Any) -> Any:
    """JAX compiles again when it cannot read an entry, but it never overwrites a file.

    An entry that a killed process left half written would therefore slow every later start.
    """
    try:
        return _read_entry(cache_key, *arguments, **options)
    except Exception:
        with suppress(OSError):  # The folder may be read-only.
            Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()
        raise
