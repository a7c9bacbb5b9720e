"""Hashes of values and files. Those of large files are cached, so weights are read once."""

import hashlib
import json
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxinfer.utils.disk_cache import cache_root
from jaxinfer.utils.file_stamps import FileStamp

logger = logging.getLogger(__name__)

MIN_CACHED_BYTES = 16 << 20
# A file system's clock can tick this slowly, and a second write in one tick changes no time.
CLOCK_TICK_SECONDS = 2
# `sampled_hash` reads about this many bytes of a larger file, evenly spread.
SAMPLED_BYTES = 4 << 20
SAMPLED_BLOCK_BYTES = 4 << 10


def hash_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def add_hashes(first: str, second: str) -> str:
    """Combines hashes by adding them, so that a run's parts add up to the hash of the whole."""
    return f"{(int(first, 16) + int(second, 16)) % 2**256:064x}"


def content_hash(path: Path) -> str:
    """Returns the file's SHA-256. A cache that cannot be read or written only costs time."""
    stamp = FileStamp.of(path)
    if stamp.size < MIN_CACHED_BYTES:
        return _sha256(path)
    entry = _cache_entry(path)
    with suppress(OSError, ValueError, TypeError):
        cached_stamp, digest = json.loads(entry.read_bytes())
        if cached_stamp == list(stamp):
            return digest
    is_settled = time.time() - stamp.ctime_ns / 1e9 >= CLOCK_TICK_SECONDS
    logger.info("hashing %s", path)
    digest = _sha256(path)
    if is_settled:
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(json.dumps([stamp, digest]))
    return digest


def sampled_hash(path: Path) -> str | None:
    """Hashes the size and a sample of the bytes. Older run folders know a file by this alone."""
    if not path.is_file():
        return None
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        stride = SAMPLED_BLOCK_BYTES * max(1, size // SAMPLED_BYTES)
        for start in range(0, size, stride):
            file.seek(start)
            digest.update(file.read(SAMPLED_BLOCK_BYTES))
    return digest.hexdigest()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _cache_entry(path: Path) -> Path:
    return cache_root() / "hashes" / hashlib.sha256(bytes(path.resolve())).hexdigest()
