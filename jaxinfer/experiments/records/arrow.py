"""Reads Parquet files, and turns Arrow's values into those that JSON has."""

import importlib.util
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxinfer.experiments.records.fields import Records
from jaxinfer.utils.errors import first_line, missing_file

BATCH_ROWS = 256


def require_package(name: str, source: object) -> None:
    if not importlib.util.find_spec(name):
        raise ValueError(f"reading {source} needs {name}: pip install 'jaxinfer[eval]'")


def parquet_records(path: Path) -> Records:
    require_package("pyarrow", path)
    import pyarrow.parquet

    if not path.exists():
        raise missing_file(path)
    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
            yield from batch_records(str(path), file.iter_batches(BATCH_ROWS))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path}: not a valid Parquet file ({first_line(error)})") from None


def batch_records(source: str, batches: Iterable[Any]) -> Records:
    records = (record for batch in batches for record in _widened(batch).to_pylist())
    for number, record in enumerate(records, start=1):
        yield f"{source}, row {number}", _plain(record)


def _widened(batch: Any) -> Any:
    """Goes through text, since a float32 0.1 would otherwise become 0.10000000149."""
    for index, field in enumerate(batch.schema):
        if field.type == "float32":
            batch = batch.set_column(index, field.name, batch[index].cast("string").cast("float64"))
    return batch


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None  # pandas marks a gap with NaN.
    if isinstance(value, bytes):  # Some writers do not mark their text as text.
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | float | None) else str(value)
