"""The interface for writing a task. A task reads rows, makes their prompts, and scores outputs.

A config names a subclass of `Task` as `task.name: my_module:MyTask`. See docs/scoring.md.
"""

import abc
import dataclasses
import functools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Protocol, Self

from pydantic import AfterValidator, Field

from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.config.base import ONE_OR_MANY, Name, Settings
from jaxinfer.outputs import CompletionOutput, Prompt, RequestOutput
from jaxinfer.scoring import matching
from jaxinfer.scoring.registry import (
    METRICS,
    Extractor,
    Metric,
    check_extractor,
    check_metric,
    find_extractor,
    require_packages,
)
from jaxinfer.scoring.user_code import import_code, is_code
from jaxinfer.utils.errors import brief

__all__ = ["Encoder", "Row", "Task", "score"]

Content = str | list[dict[str, Any]]  # text, or chat messages
Prediction = dict[str, Any]  # a line of predictions.jsonl

# These keys of a task can name the user's code, as `module:name`.
CODE_KEYS = ("name", "metric", "extract", "reference_extract")


@dataclass(frozen=True)
class Row:
    id: int | str
    content: Any = None  # whatever the task makes the prompt from
    ground_truth: Any = None  # a list of references
    # These go into each prediction. The metrics are broken down by subset, length and depth.
    labels: dict[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    where: str = field(default="", compare=False)  # its file and line
    # This is the input's record, for a user's scorer, `group_by` and `keep_columns`.
    columns: dict[str, Any] = field(default_factory=dict, compare=False)
    context_tokens: int | None = None  # `encode` may set this. See `SamplingParams`.

    def __post_init__(self) -> None:
        # A string would pass for a list of one-letter references.
        if not isinstance(self.ground_truth, list | None):
            raise ValueError(f"a row's ground_truth is a list, not {brief(self.ground_truth)}")

    @property
    def place(self) -> str:
        """Names the row in a message."""
        return self.where or f"row {self.id!r}"


class Model(Protocol):
    """The part of an `LLM` that makes prompts. A dry run has only this much."""

    @property
    def config(self) -> EngineConfig: ...

    def get_tokenizer(self) -> Any: ...

    def get_default_sampling_params(self) -> SamplingParams: ...

    def tokenize(self, prompt: Content, *, answer_prefix: str = "") -> Prompt: ...

    def thought_after(self, prompt: Prompt) -> Any: ...


class Encoder:
    """Gives a task the model's tokenizer and context length."""

    THOUGHT_HINT = (
        "the chat template opens one, so turn thinking off in engine.default_chat_template_kwargs, "
        "or begin task.answer_prefix with the marker that ends it"
    )

    def __init__(self, model: Model, chat: bool) -> None:
        self._model = model
        self.tokenizer = model.get_tokenizer()
        self.is_chat = chat and bool(self.tokenizer.chat_template)
        self.max_length: int = model.config.max_model_len or 0
        self.thinking_room = 0  # A task that cuts prompts leaves this much for a thought.

    def prompt(self, content: Content, answer_prefix: str = "") -> Prompt:
        """`answer_prefix` follows the chat template, for the model to continue."""
        if self.is_chat and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        prompt = self._model.tokenize(content, answer_prefix=answer_prefix)
        is_prefixed_chat = answer_prefix and not isinstance(content, str)
        # A prefix may open a thought on purpose, so the template alone must have opened it.
        if is_prefixed_chat and self.leaves_thought_open(prompt) and self._opens_thoughts:
            raise ValueError(f"the answer prefix would be inside a thought; {self.THOUGHT_HINT}")
        return prompt

    def leaves_thought_open(self, prompt: Prompt) -> bool:
        thought = self._model.thought_after(prompt)
        return bool(thought and thought.is_open)

    @functools.cached_property
    def thinks(self) -> bool:
        """Whether the model may think before it answers a prompt that is text."""
        return self.is_chat and self._model.thought_after(self._any_chat()) is not None

    @functools.cached_property
    def answer_header(self) -> str:
        """What a chat model writes before any answer, such as Harmony's final channel."""
        thought = self._model.thought_after(self._any_chat()) if self.is_chat else None
        return thought.form.answer_header if thought else ""

    @functools.cached_property
    def _opens_thoughts(self) -> bool:
        return self.leaves_thought_open(self._any_chat())

    def _any_chat(self) -> Prompt:
        return self._model.tokenize([{"role": "user", "content": "a"}])

    def text(self, text: str) -> list[int]:
        """Tokenizes text without adding special tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


class Task(Settings, abc.ABC):
    """A subclass's fields are the keys of a config's `task` section. It must define `read`."""

    name: str
    metric: Annotated[str, AfterValidator(check_metric)] | None = None  # It replaces `score`.
    extract: Annotated[Any, AfterValidator(check_extractor)] = None
    reference_extract: Annotated[Any, AfterValidator(check_extractor)] = None
    scorer_timeout: float = Field(default=10, gt=0, le=86_400)  # in seconds, for each sample
    keep_prompt: bool = False
    keep_columns: Annotated[list[Name], ONE_OR_MANY] | None = None
    group_by: Annotated[list[Name], ONE_OR_MANY] | None = None

    # Benchmarks are greedy, unless the config says otherwise.
    sampling_defaults: ClassVar[dict[str, Any] | None] = {"temperature": 0}
    generates: ClassVar[bool] = True  # A task that only reads logprobs does not.

    @abc.abstractmethod
    def read(self) -> Iterator[Row]:
        """Yields the rows without the model, so that bad input is found before the model loads.

        It is called several times, and must yield the same rows each time.
        """

    @property
    def uses_chat(self) -> bool:
        """Whether a prompt that is text goes through the model's chat template."""
        return True

    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        """Returns the row's prompt, and the row with any labels or ground truth found meanwhile."""
        return row, encoder.prompt(row.content)

    def token_cap(self) -> int | None:
        """Returns the default limit on an answer's tokens, if all rows share one."""
        return None

    def score(self, row: Row, text: str) -> float:
        """Scores an answer against the row's ground truth, from 0 to 1."""
        if is_code(self.metric):
            references = list(row.ground_truth or ())
            return import_code(self.metric)(text, references, row.columns or row.labels)
        return METRICS[self.metric or "exact_match"].score(text, row.ground_truth)

    def describe(self, row: Row) -> str:
        """Returns the prompt as text, for the report."""
        first = row.content[0] if isinstance(row.content, list) and row.content else None
        is_chat = isinstance(first, dict) and "role" in first
        return as_text(row.content) if is_chat or isinstance(row.content, str) else ""

    # A run calls the methods below. Few tasks need to replace them.

    def require_rows(self) -> None:
        if next(iter(self.read()), None) is None:
            raise ValueError(f"{getattr(self, 'input', None) or 'task.prompts'} has no prompts")

    def rows(self, encoder: Encoder, source: Iterable[Row] | None = None) -> Iterator[Row]:
        """Yields the rows to run, from `source` if given. A task may recut them by their tokens."""
        return iter(source or self.read())

    def check_sampling(self, sampling: SamplingParams) -> None:
        """Raises for settings that make no sense for the task."""

    def pinned(self) -> Self:
        """Returns the task with the revision of its data filled in, for the manifest."""
        return self

    def prediction(self, row: Row, request: RequestOutput, sample: CompletionOutput) -> Prediction:
        """Returns the fields that the task adds to a sample's line, or replaces there."""
        return {}

    def upgraded(self, prediction: Prediction) -> Prediction:
        """Returns a prediction that an older release stored, with the score that it gets now."""
        return prediction

    @property
    def imports(self) -> dict[str, str]:
        """Returns each `module:name` that the task uses, by its key."""
        return {key: name for key in CODE_KEYS if is_code(name := getattr(self, key))}

    @property
    def reads_columns(self) -> bool:
        """Whether the input's other columns can change a prediction's line."""
        return bool(self.imports or self.keep_columns or self.group_by)

    def references(self, row: Row) -> list[Any] | None:
        """Returns the references as they are scored, and refuses one that no answer could match."""
        if row.ground_truth is None:
            return None
        return [self._reference(given) for given in row.ground_truth]

    def grade(self, row: Row, text: str) -> Prediction:
        """Extracts and scores the answer in an output, and returns the fields for its line."""
        fields: Prediction = {}
        answer: str | None = text
        canonical = self._metric and self._metric.canonical
        if extract := self._extractor:
            answer = fields["extracted"] = extract(text)
            canonical = canonical or matching.bare
        if answer is not None and canonical:
            fields["vote"] = canonical(answer)
        if references := self.references(row):
            fields["ground_truth"] = references
        if references or self._scores_without_references:
            scored_row = dataclasses.replace(row, ground_truth=references)
            # A config's metric outranks the scoring that a subclass defines.
            score = Task.score if self.metric else type(self).score
            fields["score"] = 0.0 if answer is None else _checked(score(self, scored_row, answer))
        return fields

    @property
    def _metric(self) -> Metric | None:
        """Returns the built-in metric that scores this task, if one does."""
        return METRICS.get(self.metric or ("" if self._has_own_score else "exact_match"))

    @property
    def _has_own_score(self) -> bool:
        return type(self).score is not Task.score

    @property
    def _scores_without_references(self) -> bool:
        """A user's code may need none, as when it runs the tests in a column."""
        return is_code(self.metric) if self.metric else is_code(self.name) and self._has_own_score

    @property
    def _extractor(self) -> Extractor | None:
        if self.extract:
            return find_extractor(self.extract)
        return self._metric.extract if self._metric else None

    def _reference(self, given: Any) -> Any:
        found = given
        if self.reference_extract:
            found = find_extractor(self.reference_extract)(str(given))
            if found is None:
                raise ValueError(f"reference_extract finds nothing in the reference {brief(given)}")
        if self._metric is None:
            return found
        read = self._metric.read_reference or self._metric.extract
        readable = read(str(found)) if read else str(found)
        if readable is None:
            advice = "set task.reference_extract to take the answer out of it"
            if self.metric == "choice":
                advice = "if it is a choice's text or index, set task.choices_field"
            raise ValueError(
                f"the metric `{self.metric}` finds no single answer in the reference "
                f"{brief(found)}; {advice}"
            )
        return readable


class _Scoring(Task):
    def read(self) -> Iterator[Row]:
        return iter(())


def score(
    prediction: str,
    reference: str | float | Sequence[str | float],
    *,
    metric: str,
    extract: str | dict[str, str] | None = None,
    reference_extract: str | dict[str, str] | None = None,
) -> float:
    """Scores one output as a run would, in this process. The names are those of a config."""
    if not isinstance(prediction, str):
        raise ValueError(f"a prediction is text, not {brief(prediction)}")
    require_packages(metric)
    task = _Scoring(name="", metric=metric, extract=extract, reference_extract=reference_extract)
    references = list(reference) if isinstance(reference, list | tuple) else [reference]
    fields = task.grade(Row(0, ground_truth=list(map(str, references))), prediction)
    if "score" not in fields:
        raise ValueError(f"the metric `{metric}` needs a reference")
    return fields["score"]


def as_text(content: Content) -> str:
    """Writes a conversation with each speaker's role above their message."""
    if isinstance(content, str):
        return content
    return "\n\n".join(f"[{message['role']}]\n{message.get('content')}" for message in content)


def _checked(score: Any) -> float:
    value = score.item() if hasattr(score, "item") else score  # NumPy's bool is not a number.
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"a score is a number from 0 to 1, not {brief(score)}")
    return float(value)
