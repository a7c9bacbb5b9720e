"""What the invariance probe found, kept beside the compiled programs that it is about."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
from jax._src.cache_key import _hash_accelerator_config

from jaxinfer.runner.devices import hosts_of
from jaxinfer.runner.programs import Call, Compiler, Program


class Verdicts:
    """A verdict is the name of an empty file, so it cannot be half written."""

    def __init__(self, compiler: Compiler, model: str) -> None:
        self._folder: Path | None = None
        self._digests: dict[Program, str] = {}
        cache = jax.config.values["jax_compilation_cache_dir"]
        is_local = (
            cache and "://" not in cache and jax.config.values["jax_enable_compilation_cache"]
        )
        # Hosts run the probe together, so none may skip it by itself.
        if is_local and len(hosts_of(compiler.mesh)) == 1:
            self._folder = Path(cache, "invariance")
            self._context = repr((model, compiler.options, _describe_machine(compiler)))

    def key(self, calls: Iterable[Call], question: str) -> str:
        """It changes with the programs' code, and with whatever else could change their bits."""
        if not self._folder:
            return ""
        digests = [self._digest(*call) for call in calls]
        return hashlib.sha256(repr((self._context, digests, question)).encode()).hexdigest()

    def get(self, key: str) -> bool | None:
        if not self._folder:
            return None
        for agrees in (False, True):
            if os.path.exists(self._folder / f"{key}-{agrees}"):
                return agrees
        return None

    def put(self, key: str, agrees: bool) -> None:
        if self._folder:
            with suppress(OSError):  # A cache that cannot be written costs only time.
                self._folder.mkdir(parents=True, exist_ok=True)
                (self._folder / f"{key}-{agrees}").touch()

    def _digest(self, program: Program, arguments: tuple[object, ...]) -> str:
        if program not in self._digests:
            code = program.lower(*arguments).as_text()
            self._digests[program] = hashlib.sha256(code.encode()).hexdigest()
        return self._digests[program]


def _describe_machine(compiler: Compiler) -> tuple[object, ...]:
    devices = compiler.mesh.devices.ravel()
    hardware = hashlib.sha256()
    _hash_accelerator_config(hardware, devices)  # It is what JAX keys compiled programs by.
    return (
        hardware.hexdigest(),
        np.show_config("dicts").get("SIMD Extensions"),
        devices[0].client.platform_version,
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        jax.__version__,
        jax.lib.__version__,
        os.environ.get("XLA_FLAGS"),
        jax.config.values["jax_disable_most_optimizations"],
    )
