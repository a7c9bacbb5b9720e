"""Reads CSV and TSV as spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxinfer.experiments.records.fields import MAX_RECORD_CHARACTERS, Records, field_name
from jaxinfer.utils.text_files import read_lines

MAX_TITLE_LINES = 20
DELIMITERS = ",;\t|"


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def table_records(path: Path, needed: Collection[str], optional: Collection[str]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = read_lines(path, MAX_RECORD_CHARACTERS)
    top = list(islice(lines, MAX_TITLE_LINES + 2))
    header = _find_header(path, top, needed, optional)
    for where, cells in _rows(path, header, chain(top[header.line :], lines)):
        if any(cell.strip() for cell in cells[len(header.names) :]):
            raise ValueError(
                f"{where}: {len(cells)} cells under {len(header.names)} headings; put text that "
                f"holds {header.delimiter!r} in quotes"
            )
        named = zip(header.names, chain(cells, [""] * len(header.names)), strict=False)
        record: dict[str, Any] = {name: cell.strip() for name, cell in named if name}
        repeats_header = all(field_name(cell) == name for name, cell in record.items())
        if any(record.values()) and not repeats_header:
            if number := re.fullmatch(r"(0|[1-9][0-9]{0,14})(\.0)?", record.get("id", "")):
                record["id"] = int(number[1])
            yield where, record


def _find_header(
    path: Path, lines: list[str], needed: Collection[str], optional: Collection[str]
) -> _Header:
    """The header is the first line that names the most columns, since a title may name one too."""
    candidates = [
        _Header(number, delimiter, names)
        for number, line in enumerate(lines, start=1)
        for delimiter in DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        if set(names := list(map(field_name, cells))).intersection(needed)
    ]
    if not candidates:
        wanted = " or ".join(map(repr, needed))
        raise ValueError(
            f"{path}: no header with a column {wanted} in the first lines; to use other columns, "
            "name them in task.prompt_template, like '{column}'"
        )
    header = max(candidates, key=lambda one: len({*needed, *optional}.intersection(one.names)))
    if any(line.strip(f"{DELIMITERS} \n") for line in lines[candidates[0].line : header.line - 1]):
        raise ValueError(
            f"{path}: lines {candidates[0].line} and {header.line} could both be the header"
        )
    if twice := [name for name in header.names if name and header.names.count(name) > 1]:
        raise ValueError(f"{path}, line {header.line}: two columns are called {twice[0]!r}")
    return header


def _rows(path: Path, header: _Header, lines: Iterator[str]) -> Iterator[tuple[str, list[str]]]:
    last_line = ""

    def remembered() -> Iterator[str]:
        nonlocal last_line
        for line in lines:
            yield (last_line := line)

    reader = csv.reader(
        remembered(), delimiter=header.delimiter, strict=True, skipinitialspace=True
    )
    while True:
        start = reader.line_num
        where = f"{path}, line {header.line + start + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if header.delimiter != "\t" or reader.line_num > start + 1:
                raise ValueError(f"{where}: not valid CSV ({error}); check its quotes") from None
            # Most TSV has no quoting, so a cell may open with a quote.
            cells = last_line.split("\t")
        if reader.line_num > start + 1 and header.delimiter == "\t" and "\t" in "".join(cells):
            raise ValueError(f"{where}: a quote that opens a cell runs on into the next rows")
        yield where, cells
