"""The base class of tasks. A task reads rows, turns each into a prompt, and scores the outputs."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, Field

from jaxinfer.config import SamplingParams
from jaxinfer.config.base import ONE_OR_MANY, Settings
from jaxinfer.outputs import CompletionOutput, Prompt, RequestOutput
from jaxinfer.utils.errors import brief

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

Content = str | list[dict[str, Any]]  # text, or chat messages
Prediction = dict[str, Any]  # a line of predictions.jsonl

T = TypeVar("T")


def _distinct(values: list[T]) -> list[T]:
    if len(set(values)) < len(values):
        raise ValueError(f"{brief(values)} lists a value twice")
    return values


OneOrMore = Annotated[
    list[T],
    ONE_OR_MANY,
    Field(min_length=1),
    AfterValidator(_distinct),
]


@dataclass(frozen=True)
class Row:
    id: int | str
    content: Any = None  # whatever the task makes the prompt from
    ground_truth: Any = None
    # These go into each prediction. The metrics are broken down by subset, length and depth.
    labels: dict[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    where: str = field(default="", compare=False)  # its file and line


class Encoder:
    """Gives a task the model's tokenizer and context length."""

    def __init__(self, llm: "LLM", chat: bool) -> None:
        self.tokenizer = llm.get_tokenizer()
        self._tokenize = llm.tokenize
        self.is_chat = chat and bool(self.tokenizer.chat_template)
        self.max_length: int = llm.config.max_model_len or 0

    def prompt(self, content: Content, answer_prefix: str = "") -> Prompt:
        if self.is_chat and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        return self._tokenize(content, answer_prefix=answer_prefix)

    def text(self, text: str) -> list[int]:
        """Tokenizes text without adding special tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


class Task(Settings, abc.ABC):
    """A subclass's fields are the keys of a config's `task` section.

    It must define `read` and `encode`, and defines `score` if its rows have a ground truth.
    """

    name: str

    # Benchmarks are greedy, unless the config says otherwise.
    sampling_defaults: ClassVar[dict[str, Any] | None] = {"temperature": 0}

    @property
    def uses_chat(self) -> bool:
        return False

    @abc.abstractmethod
    def read(self) -> Iterator[Row]:
        """Yields the rows without the model, so that bad input is found before the model loads.

        It is called several times, and must yield the same rows each time.
        """

    def require_rows(self) -> None:
        if next(self.read(), None) is None:
            raise ValueError(f"{getattr(self, 'input', None) or 'task.prompts'} has no prompts")

    def rows(self, encoder: Encoder, source: Iterable[Row] | None = None) -> Iterator[Row]:
        """Yields the rows to run, from `source` if given. A task may recut them by their tokens."""
        return iter(source or self.read())

    @abc.abstractmethod
    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        """Returns the row's prompt, and the row with any labels or ground truth found meanwhile."""

    def token_cap(self) -> int | None:
        """Returns the default `max_tokens` of an answer, if all rows share one."""
        return None

    def check_sampling(self, sampling: SamplingParams) -> None:
        """Raises for settings that make no sense for the task."""

    def score(self, row: Row, text: str) -> float | None:
        """Scores an output against the row's ground truth, from 0 to 1."""
        return None

    def describe(self, row: Row) -> str:
        """Returns the prompt, or its gist, for the report."""
        return ""

    def rescored(self, prediction: Prediction) -> Prediction:
        """Returns a prediction that an older release stored, with the score that it gets now."""
        return prediction

    def prediction(self, row: Row, request: RequestOutput, sample: CompletionOutput) -> Prediction:
        """Returns the fields that the task adds to a sample's line, or replaces there."""
        if row.ground_truth is None:
            return {}
        score = 0.0 if sample.error else self.score(row, sample.text)
        return {"ground_truth": row.ground_truth, "score": score}


def truncate_middle(row: Row, prompt: Prompt, limit: int | None) -> tuple[Row, Prompt]:
    """Keeps both ends, where the instruction and the question are."""
    tokens = prompt.token_ids
    if limit is None or len(tokens) <= limit:
        return row, prompt
    labels = row.labels | {"truncated_tokens": len(tokens) - limit}
    kept = tokens[: limit // 2] + tokens[len(tokens) - (limit - limit // 2) :]
    return dataclasses.replace(row, labels=labels), dataclasses.replace(prompt, token_ids=kept)


def row_id(where: str, given: Any, default: int) -> int | str:
    if given is None or given == "":
        return default
    if isinstance(given, float) and given.is_integer():  # pandas writes 1.0 in a column with gaps.
        return int(given)
    if not isinstance(given, int | str) or isinstance(given, bool):
        raise ValueError(f"{where}: an id is text or a whole number, not {brief(given)}")
    return given


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the common prefix."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
