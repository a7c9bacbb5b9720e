"""Streams the records of a JSON, CSV, Parquet or text file, each with its file and line."""

from collections.abc import Collection
from pathlib import Path

from jaxinfer.experiments.records.arrow import parquet_records
from jaxinfer.experiments.records.fields import MAX_RECORD_CHARACTERS, Records
from jaxinfer.experiments.records.json_values import JsonRecords
from jaxinfer.experiments.records.tables import table_records
from jaxinfer.utils.text_files import read_lines


def read_records(path: Path, needed: Collection[str], optional: Collection[str] = ()) -> Records:
    """`needed` and `optional` are column names, by which a table's header is recognized."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        return JsonRecords(path).records()
    if suffix in (".csv", ".tsv"):
        return table_records(path, needed, optional)
    if suffix == ".parquet":
        return parquet_records(path)
    if suffix == ".txt":
        lines = enumerate(read_lines(path, MAX_RECORD_CHARACTERS), start=1)
        return ((f"{path}, line {n}", line.rstrip()) for n, line in lines if line.strip())
    raise ValueError(
        f"{path}: the input must be a .jsonl, .json, .csv, .tsv, .parquet or .txt file, or a data "
        "set on the hub, as hf://datasets/OWNER/NAME"
    )
