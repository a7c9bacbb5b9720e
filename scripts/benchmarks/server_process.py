"""A real `jaxinfer serve` on loopback, for benchmarks and tests."""

import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families


class ServerProcess:
    """A running server, and the file that its output goes to."""

    def __init__(self, process: subprocess.Popen, log: Path) -> None:
        self.process = process
        self.log = log

    def wait_for(self, pattern: str, seconds: float = 900) -> re.Match:
        """Waits until the log matches, and raises if the server ends or the time runs out."""
        deadline = time.monotonic() + seconds
        while True:
            has_ended = self.process.poll() is not None
            if found := re.search(pattern, self.log.read_text()):
                return found
            if has_ended or time.monotonic() > deadline:
                raise RuntimeError(f"{pattern!r} is not in the log:\n{self.log.read_text()}")
            time.sleep(0.1)

    @property
    def url(self) -> str:
        """Reading this waits until the server is ready."""
        return self.wait_for(r"ready: (\S+)/v1")[1]


@contextmanager
def server_process(*flags: object, env: dict[str, str] | None = None) -> Iterator[ServerProcess]:
    command = [sys.executable, "-m", "jaxinfer", "serve", *map(str, flags), "--port", "0"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env) as process,
    ):
        try:
            yield ServerProcess(process, Path(log.name))
        finally:
            process.kill()


def read_metrics(url: str) -> dict[str, float]:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {sample.name.removeprefix("jaxinfer_"): sample.value for sample in samples}
