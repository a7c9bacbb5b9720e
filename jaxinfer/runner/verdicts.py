"""What the invariance probe found, kept beside the compiled programs that it is about."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from jaxinfer.runner.compilation_cache import local_cache_folder
from jaxinfer.runner.devices import describe_machine, hosts_of
from jaxinfer.runner.programs import Call, Compiler, Program


class Verdicts:
    """A verdict is the name of an empty file, so it cannot be half written."""

    def __init__(self, compiler: Compiler, model: str) -> None:
        self._folder: Path | None = None
        self._digests: dict[Program, str] = {}
        cache = local_cache_folder()
        # Hosts run the probe together, so none may skip it by itself.
        if cache and len(hosts_of(compiler.mesh)) == 1:
            self._folder = cache / "invariance"
            self._context = repr((model, compiler.options, describe_machine(compiler.mesh)))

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
            self._digests[program] = program.digest(*arguments)
        return self._digests[program]
