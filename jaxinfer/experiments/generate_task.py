"""The `generate` task: prompts from the config, or from a file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from jaxinfer.config import Name
from jaxinfer.validation import Settings, brief, read_text

MAX_INPUT_BYTES = 1 << 30


@dataclass(frozen=True)
class Row:
    id: int | str
    prompt: str | list[dict[str, Any]]  # text, or chat messages


class GenerateTask(Settings):
    name: Literal["generate"]
    prompts: list[Any] | None = None
    input: Name | None = None
    chat: bool = True

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.prompts is None) == (self.input is None):
            raise ValueError("give either `prompts` or `input`")
        return self

    def rows(self) -> list[Row]:
        """Rows without an id are numbered from 0."""
        if self.input is None:
            records = ((f"task.prompts.{n}", item) for n, item in enumerate(self.prompts or ()))
        else:
            records = _read_records(Path(self.input).expanduser())  # type: ignore[assignment]
        rows: dict[str, Row] = {}
        for where, record in records:
            row = _make_row(where, record, default_id=len(rows))
            if rows.setdefault(str(row.id), row) is not row:
                raise ValueError(
                    f"{where}: the id {brief(row.id)} is used twice "
                    "(a row without one gets its number, from 0)"
                )
        if not rows:
            raise ValueError(f"{self.input or 'task.prompts'} has no prompts")
        return list(rows.values())


def _read_records(path: Path) -> Iterator[tuple[str, Any]]:
    text, suffix = read_text(path, MAX_INPUT_BYTES), path.suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".json", ".txt"):
        raise ValueError(f"{path}: the input must be a .jsonl, .json or .txt file")
    if suffix == ".txt":
        lines = enumerate(text.split("\n"), start=1)
        yield from (
            (f"{path}, line {number}", line.rstrip()) for number, line in lines if line.strip()
        )
        return
    # One reader for both kinds, since people save lists as .jsonl and lines as .json.
    decoder, at, line = json.JSONDecoder(), 0, 1
    while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line += text[start : error.pos].rstrip().count("\n")
            raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg})") from None
        except (RecursionError, ValueError):
            raise ValueError(
                f"{path}, line {line}: too deeply nested or too long a number"
            ) from None
        if isinstance(value, list) and not _is_conversation(value):
            yield from ((f"{path}, item {n}", item) for n, item in enumerate(value, start=1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, at)


def _is_conversation(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and "role" in item

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _make_row(where: str, record: Any, default_id: int) -> Row:
    fields = {"prompt": record}
    if isinstance(record, dict):
        fields = {str(key).strip().lower(): value for key, value in record.items()}
    prompt = fields.get("prompt") or fields.get("messages")
    if not (isinstance(prompt, str) and prompt) and not _is_conversation(prompt):
        quote = "; in YAML, put numbers and text with ': ' in quotes" * where.startswith("task.")
        raise ValueError(
            f"{where}: expected text, or an object with 'prompt' or 'messages', not "
            f"{brief(record)}{quote}"
        )
    row_id = default_id if fields.get("id") is None else fields["id"]
    if not isinstance(row_id, int | str) or isinstance(row_id, bool):
        raise ValueError(f"{where}: an id is text or a whole number, not {brief(row_id)}")
    return Row(row_id, prompt)  # type: ignore[arg-type]
