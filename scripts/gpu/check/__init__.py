"""The parts of gpu_check.py."""

from collections.abc import Iterator
from typing import Any

Rows = Iterator[dict[str, Any]]
