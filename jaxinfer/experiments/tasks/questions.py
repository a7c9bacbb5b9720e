"""The base of the tasks that make their prompts from the user's own records."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from jaxinfer.config.base import Name, Positive
from jaxinfer.experiments.records.fields import (
    Columns,
    field_name,
    fields_of,
    is_conversation,
    unpacked,
)
from jaxinfer.experiments.tasks.base import OneOrMore, WordedTask, row_id
from jaxinfer.experiments.tasks.choices import ReferenceIs, letter_of, read_choices
from jaxinfer.experiments.tasks.few_shot import Example, Examples, FewShot, as_messages, spaced
from jaxinfer.experiments.tasks.source import Source
from jaxinfer.experiments.tasks.template import (
    column_of,
    escape_hint,
    fill,
    look_up,
    template_fields,
    template_paths,
)
from jaxinfer.tasks import Content, Row, as_text
from jaxinfer.utils.errors import brief, prefixing_errors, suggest

PROMPT_FIELDS = ("prompt", "messages")
REFERENCE_FIELDS = ("reference", "references", "ground_truth", "answer", "answers")


class Question(NamedTuple):
    """What one record asks, before any examples or system prompt."""

    where: str
    record: dict[str, Any]
    fields: dict[str, Any]  # the record by normalized names, with `choices` if the task has them
    content: Content
    references: list[str] | None  # With choices, these are letters.


class Questions(Source, WordedTask):
    samples: Positive | None = None  # only the first so many
    system: Name | None = None
    few_shot: FewShot | None = None
    answer_prefix: str = ""
    reference_field: Name | None = None
    choices_field: OneOrMore[Name] | None = None
    choices: OneOrMore[Name] | None = None  # the same for every row
    reference_is: ReferenceIs | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_source()
        if self.prompt_template and not template_fields(self.prompt_template):
            raise ValueError("prompt_template has no field, such as {prompt}")
        if self.choices and self.choices_field:
            raise ValueError("give `choices` or `choices_field`, not both")
        if self.reference_is and not (self.choices or self._choice_columns):
            raise ValueError("`reference_is` needs `choices_field` or `choices`")
        return self

    def read(self) -> Iterator[Row]:
        """Rows without an id are numbered from 0."""
        examples = self._examples()
        has_rows = False
        has_references = False
        for number, question in enumerate(islice(self._questions(self, "task"), self.samples)):
            identity = row_id(question.where, question.fields.get("id"), number)
            content = question.content
            with prefixing_errors(question.where):
                if examples:
                    content = examples.before(content, identity, self._group(question))
                if self.system and as_messages(content)[0]["role"] == "system":
                    raise ValueError("the messages have a system prompt, and so has task.system")
            has_rows = True
            has_references |= bool(question.references)
            yield Row(
                identity,
                self._row_content(content, question),
                question.references,
                where=question.where,
                columns=Columns(question.record),
            )
        if has_rows and self._needs_references and not has_references:
            raise ValueError(
                f"{self.input or 'task.prompts'} has nothing to score against under "
                f"{' or '.join(map(repr, self._reference_names))}; name the field with "
                "task.reference_field"
            )

    def pinned(self) -> Self:
        few_shot = self.few_shot
        if few_shot and few_shot.count:
            few_shot = few_shot.at_commit()
        return self.at_commit().model_copy(update={"few_shot": few_shot})

    def _with_system(self, content: Content, is_chat: bool) -> Content:
        if not self.system:
            return content
        if isinstance(content, str) and not is_chat:
            return f"{self.system}\n\n{content}"
        return [{"role": "system", "content": self.system}, *as_messages(content)]

    def _whole_prompt(self, content: Content) -> str:
        return as_text(self._with_system(content, self.chat)) + self.answer_prefix

    def _row_content(self, content: Content, question: Question) -> Any:
        return content

    def _example_answer(self, reference: str, question: Question) -> str:
        return reference

    @property
    def _needs_references(self) -> bool:
        has_built_in_metric = self.metric and "metric" not in self.imports
        return bool(has_built_in_metric or self.reference_field or self.reference_extract)

    @property
    def _reference_names(self) -> Sequence[str]:
        return [self.reference_field] if self.reference_field else REFERENCE_FIELDS

    @property
    def _choice_columns(self) -> list[str]:
        return self.choices_field or []

    def _questions(self, source: Source, section: str) -> Iterator[Question]:
        needed = template_fields(self.prompt_template or "") or PROMPT_FIELDS
        optional = ["id", *map(column_of, [*self._reference_names, *self._choice_columns])]
        for where, given in source.records(section, needed, optional):
            record = given if isinstance(given, dict) else {"prompt": given}
            fields = fields_of(where, record)
            with prefixing_errors(where):
                found = (_references(look_up(fields, name)) for name in self._reference_names)
                references = next(filter(None, found), None)
                self._refuse_leak(fields, references or [])
                if self.choices or self._choice_columns:
                    choices = self.choices or read_choices(fields, self._choice_columns)
                    fields["choices"] = choices
                    letters = [letter_of(x, choices, self.reference_is) for x in references or ()]
                    references = letters or None
                content = self._content(where, fields, given)
            if isinstance(content, list):
                content = [_message(where, message) for message in content]
            yield Question(where, record, fields, content, references)

    def _examples(self) -> Examples | None:
        if not self.few_shot or not self.few_shot.count:
            return None
        source = self.few_shot.source(self)
        try:
            source.check_source()
        except ValueError as error:
            advice = "task.few_shot.input=FILE names the examples, and count=0 drops them"
            raise ValueError(f"task.few_shot: {error}. {advice}") from None
        questions = self._questions(source, "task.few_shot")
        return Examples(self.few_shot, filter(None, map(self._example, questions)))

    def _example(self, question: Question) -> Example | None:
        """A record without an answer is no example."""
        assert self.few_shot
        with prefixing_errors(question.where):
            if template := self.few_shot.answer_template:
                answer = fill(template, question.fields, "answer_template")
            elif question.references:
                answer = self._example_answer(question.references[0], question)
            else:
                return None
            answer = spaced(self.answer_prefix, answer)
            return Example(question.content, answer, self._group(question))

    def _group(self, question: Question) -> str:
        if not self.few_shot or not (column := self.few_shot.match):
            return ""
        if (value := look_up(question.fields, column)) is None:
            hint = suggest(column, question.fields)
            raise ValueError(f"no value for task.few_shot.match's {column!r}; {hint}")
        return str(value)

    def _refuse_leak(self, fields: dict[str, Any], references: list[str]) -> None:
        """Refuses a template that shows the reference. It may show an `answer` that differs."""
        for name in template_paths(self.prompt_template or ""):
            is_reference = any(_is_within(name, path) for path in self._reference_names)
            if is_reference and set(references) & set(_references(look_up(fields, name)) or ()):
                raise ValueError(
                    f"prompt_template's {{{name}}} would put the reference into the prompt; "
                    f"{escape_hint(name)}, or name another field with task.reference_field"
                )

    def _content(self, where: str, fields: dict[str, Any], record: Any) -> Content:
        if self.prompt_template:
            return fill(self.prompt_template, fields)
        content = fields.get("prompt") or unpacked(fields.get("messages"))
        if is_conversation(content) or (isinstance(content, str) and fields.get("prompt")):
            return content
        hint = "; other fields need a task.prompt_template, like '{question}'"
        if where.startswith("task."):
            hint = "; in YAML, put numbers and text with ': ' in quotes"
        elif not isinstance(record, dict) or any(name in fields for name in PROMPT_FIELDS):
            hint = ""
        raise ValueError(
            f"expected text, or an object with 'prompt' or 'messages', not {brief(record)}{hint}"
        )


def _is_within(path: str, outer: str) -> bool:
    return f"{field_name(path)}[".startswith(f"{field_name(outer)}[")


def _message(where: str, given: dict[str, Any]) -> dict[str, Any]:
    message = fields_of(where, given)
    if message.get("content") is None and not message.get("tool_calls"):
        raise ValueError(f"{where}: the message {brief(given)} has no 'content'")
    # A template would take "User" for some other speaker, and say nothing.
    return message | {"role": str(message["role"]).strip().lower()}


def _references(value: Any) -> list[str] | None:
    value = unpacked(value)
    items = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise ValueError(f"a reference is text, a number or a list, not {brief(value)}")
    return [text for item in items if (text := str(item).strip())] or None
