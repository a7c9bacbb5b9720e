"""Telling one version of our source from another, for what is cached on disk."""

import functools
import hashlib
import os
from pathlib import Path

from jaxinfer.utils import IMPORTED_AT_NS

OUR_PACKAGES = ("jaxinfer", "pallas_kernels")
OUR_FOLDERS = tuple(Path(__file__).parents[2] / package for package in OUR_PACKAGES)


def source_digest() -> str | None:
    """A hash of our source files, or None if one has changed since they were imported."""
    try:
        digest, paths = _read_source()
        is_current = all(os.stat(path).st_ctime_ns < IMPORTED_AT_NS for path in paths)
    except OSError:
        return None
    return digest if paths and is_current else None


@functools.cache
def _read_source() -> tuple[str, list[Path]]:
    paths = [path for folder in OUR_FOLDERS for path in sorted(folder.rglob("*.py"))]
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in paths]
    return hashlib.sha256(b"".join(digests)).hexdigest(), paths
