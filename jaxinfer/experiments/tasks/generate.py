"""The `generate` task: the user's own prompts, from the config or from a file."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from jaxinfer.config.base import Name, Positive
from jaxinfer.experiments.records import read_records
from jaxinfer.experiments.records.fields import field_name, fields_of, is_conversation
from jaxinfer.experiments.tasks import matching
from jaxinfer.experiments.tasks.base import (
    Content,
    Encoder,
    Prediction,
    Row,
    Task,
    row_id,
    truncate_middle,
)
from jaxinfer.experiments.tasks.template import escape_hint, fill, template_fields
from jaxinfer.outputs import Prompt
from jaxinfer.utils.errors import brief

PROMPT_FIELDS = ("prompt", "messages")
REFERENCE_FIELDS = ("reference", "references", "ground_truth", "answer", "answers")
METRICS = {
    "exact_match": matching.exact_match,
    "substring": matching.substring,
    "f1": matching.f1,
}


class Generate(Task):
    prompts: list[Any] | None = None
    input: Name | None = None
    samples: Positive | None = None  # only the first so many
    chat: bool = True
    prompt_template: Name | None = None
    answer_prefix: str = ""
    reference_field: Name | None = None
    metric: Literal["exact_match", "substring", "f1"] | None = None
    max_prompt_tokens: Positive | None = None

    sampling_defaults: ClassVar[None] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.prompts is None) == (self.input is None):
            raise ValueError("give either `prompts` or `input`")
        if self.prompt_template and not template_fields(self.prompt_template):
            raise ValueError("prompt_template has no field, such as {prompt}")
        return self

    @property
    def uses_chat(self) -> bool:
        return self.chat

    def read(self) -> Iterator[Row]:
        """Rows without an id are numbered from 0."""
        names = [field_name(self.reference_field)] if self.reference_field else REFERENCE_FIELDS
        records: Iterator[tuple[str, Any]]
        if self.input is None:
            records = ((f"task.prompts.{n}", item) for n, item in enumerate(self.prompts or ()))
        else:
            columns = template_fields(self.prompt_template or "") or PROMPT_FIELDS
            records = read_records(Path(self.input), columns, ["id", *names])
        has_rows = False
        has_references = False
        for number, (where, record) in enumerate(islice(records, self.samples)):
            fields = fields_of(where, record) if isinstance(record, dict) else {"prompt": record}
            references = next(
                filter(None, (_references(where, fields.get(n)) for n in names)), None
            )
            self._refuse_leak(where, fields, names, references or [])
            content = self._content(where, fields, record)
            has_rows = True
            has_references |= bool(references)
            yield Row(row_id(where, fields.get("id"), number), content, references, where=where)
        if has_rows and (self.metric or self.reference_field) and not has_references:
            raise ValueError(
                f"{self.input or 'task.prompts'} has nothing to score against under "
                f"{' or '.join(map(repr, names))}; name the field with task.reference_field"
            )

    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        prompt = encoder.prompt(row.content, self.answer_prefix)
        return truncate_middle(row, prompt, self.max_prompt_tokens)

    def score(self, row: Row, text: str) -> float:
        return METRICS[self.metric or "exact_match"](text, row.ground_truth)

    def rescored(self, prediction: Prediction) -> Prediction:
        if "ground_truth" not in prediction or "error" in prediction:
            return prediction
        row = Row(prediction["id"], ground_truth=prediction["ground_truth"])
        return prediction | {"score": self.score(row, prediction["prediction"])}

    def describe(self, row: Row) -> str:
        return row.content if isinstance(row.content, str) else str(row.content[-1].get("content"))

    def _refuse_leak(
        self, where: str, fields: dict[str, Any], names: Sequence[str], references: list[str]
    ) -> None:
        """Refuses a template that shows the reference. It may show an `answer` that differs."""
        for name in template_fields(self.prompt_template or ""):
            if name in names and set(references) & set(_references(where, fields.get(name)) or ()):
                raise ValueError(
                    f"{where}: prompt_template's {{{name}}} would put the reference into the "
                    f"prompt; {escape_hint(name)}, or name another field with task.reference_field"
                )

    def _content(self, where: str, fields: dict[str, Any], record: Any) -> Content:
        if self.prompt_template:
            names = template_fields(self.prompt_template)
            missing = [
                name for name in names if not isinstance(fields.get(name), str | int | float)
            ]
            if missing or all(fields[name] == "" for name in names):
                name = (missing or names)[0]
                hint = "" if name in fields else f"; add that field, or {escape_hint(name)}"
                raise ValueError(f"{where}: no text for prompt_template's {{{name}}}{hint}")
            return fill(self.prompt_template, fields)
        content = fields.get("prompt") or _unpacked(fields.get("messages"))
        if isinstance(content, str) and content and fields.get("prompt"):
            return content
        if is_conversation(content):
            return [_message(where, message) for message in content]
        hint = "; other fields need a task.prompt_template, like '{question}'"
        if where.startswith("task."):
            hint = "; in YAML, put numbers and text with ': ' in quotes"
        elif not isinstance(record, dict) or any(name in fields for name in PROMPT_FIELDS):
            hint = ""
        raise ValueError(
            f"{where}: expected text, or an object with 'prompt' or 'messages', not "
            f"{brief(record)}{hint}"
        )


def _message(where: str, given: dict[str, Any]) -> dict[str, Any]:
    message = fields_of(where, given)
    if message.get("content") is None and not message.get("tool_calls"):
        raise ValueError(f"{where}: the message {brief(given)} has no 'content'")
    # A template would take "User" for some other speaker, and say nothing.
    return message | {"role": str(message["role"]).strip().lower()}


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list of text or of messages as JSON, or as Python prints it."""
    if isinstance(value, str) and re.match(r"""\[\s*["'{]""", value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _references(where: str, value: Any) -> list[str] | None:
    value = _unpacked(value)
    items = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise ValueError(f"{where}: a reference is text, a number or a list, not {brief(value)}")
    return [text for item in items if (text := str(item).strip())] or None
