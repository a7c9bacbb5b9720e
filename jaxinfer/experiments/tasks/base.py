"""What every task provides: rows, their tokens, and scores for what comes back."""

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
    """The model's tokenizer and limits, as tasks need them."""

    def __init__(self, llm: "LLM", chat: bool) -> None:
        self.tokenizer, self._tokenize = llm.get_tokenizer(), llm.tokenize
        self.is_chat = chat and bool(self.tokenizer.chat_template)
        self.max_length: int = llm.config.max_model_len or 0

    def prompt(self, content: Content, answer_prefix: str = "") -> Prompt:
        if self.is_chat and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        return self._tokenize(content, answer_prefix=answer_prefix)

    def text(self, text: str) -> list[int]:
        """Without special tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


class Task(Settings, abc.ABC):
    name: str

    # Benchmarks are greedy, unless the config says otherwise.
    sampling_defaults: ClassVar[dict[str, Any] | None] = {"temperature": 0}

    @property
    def uses_chat(self) -> bool:
        return False

    @abc.abstractmethod
    def read(self) -> Iterator[Row]:
        """Everything that can be known, or can be wrong, without the model."""

    def require_rows(self) -> None:
        if next(self.read(), None) is None:
            raise ValueError(f"{getattr(self, 'input', None) or 'task.prompts'} has no prompts")

    def rows(self, encoder: Encoder, source: Iterable[Row] | None = None) -> Iterator[Row]:
        """The rows to run. `source` takes the place of a fresh `read`."""
        return iter(source or self.read())

    @abc.abstractmethod
    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        """Also returns the row with whatever was found out on the way."""

    def token_cap(self) -> int | None:
        """The task's own limit on an answer, if all of its rows share one."""
        return None

    def check_sampling(self, sampling: SamplingParams) -> None:
        """Raises for settings that make no sense for the task."""

    def score(self, row: Row, text: str) -> float | None:
        return None

    def describe(self, row: Row) -> str:
        """The prompt, or its gist, for people to read."""
        return ""

    def rescored(self, prediction: Prediction) -> Prediction:
        """A line that an older jaxinfer wrote, with the score that it gets today."""
        return prediction

    def prediction(self, row: Row, request: RequestOutput, sample: CompletionOutput) -> Prediction:
        """The fields that the task adds to a sample's line, or replaces there."""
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
    if isinstance(given, float) and given.is_integer():  # as pandas writes a column with gaps
        return int(given)
    if not isinstance(given, int | str) or isinstance(given, bool):
        raise ValueError(f"{where}: an id is text or a whole number, not {brief(given)}")
    return given


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the start that they have in common."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
