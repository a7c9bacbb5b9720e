"""The parts of gpu_check.py.

A part is a function that yields a row of figures for each result. A row with a false "ok" fails the
part, and one with a "goal" fills a cell of the table. With `toy` it runs at sizes that suit a CPU.
"""

from collections.abc import Iterator
from typing import Any

Rows = Iterator[dict[str, Any]]
