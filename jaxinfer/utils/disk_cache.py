"""Results that are kept between processes. Losing one, or failing to write it, costs only time."""

import hashlib
import os
import uuid
import zlib
from contextlib import suppress
from pathlib import Path


def cache_root() -> Path:
    if root := os.environ.get("JAXINFER_CACHE_ROOT"):
        return Path(root).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxinfer")


class CacheEntry:
    """One file, named by a hash of everything that its content depends on."""

    def __init__(self, folder: Path, key: object) -> None:
        self._path = folder / hashlib.sha256(ascii(key).encode()).hexdigest()

    def read(self) -> bytes | None:
        """An entry that fails zlib's checksum counts as missing."""
        try:
            return zlib.decompress(self._path.read_bytes())
        except (OSError, zlib.error):
            return None

    def write(self, content: bytes) -> None:
        """Other processes see the old content or the new one, and never a part."""
        unfinished = self._path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                unfinished.write_bytes(zlib.compress(content, level=1))
                unfinished.replace(self._path)
            finally:
                unfinished.unlink(missing_ok=True)
