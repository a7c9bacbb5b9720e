"""The `perplexity` task: how likely the model finds a text, window by window."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from jaxinfer.config import SamplingParams
from jaxinfer.config.base import Name, Positive, Size
from jaxinfer.outputs import CompletionOutput, Prompt, RequestOutput
from jaxinfer.tasks import Encoder, Prediction, Row, Task
from jaxinfer.utils.text_files import read_text

MAX_TEXT_BYTES = 64 << 20
MAX_CHARACTERS_PER_TOKEN = 64


class Perplexity(Task):
    input: Name
    length: Annotated[Size, Field(ge=2)] | None = None  # of a window; by default, the model's
    samples: Positive | None = None  # only the first so many windows

    sampling_defaults: ClassVar[dict[str, Any]] = {"temperature": 0, "prompt_logprobs": 0}
    generates: ClassVar[bool] = False

    @model_validator(mode="after")
    def _refuse_scoring_keys(self) -> Self:
        if self.metric or self.extract or self.reference_extract or self.reads_columns:
            raise ValueError("perplexity has no answers or columns, to extract, score or group")
        return self

    @property
    def uses_chat(self) -> bool:
        return False

    def describe(self, row: Row) -> str:
        return ""

    def token_cap(self) -> int:
        return 1  # The engine samples at least one token.

    def check_sampling(self, sampling: SamplingParams) -> None:
        if (sampling.n, sampling.max_tokens) != (1, 1) or sampling.prompt_logprobs is None:
            raise ValueError(
                "perplexity only scores a text; unset sampling.n, max_tokens and prompt_logprobs"
            )

    def read(self) -> Iterator[Row]:
        text = read_text(Path(self.input), MAX_TEXT_BYTES)
        if not text.strip():
            raise ValueError(f"{self.input} has no text")
        yield Row("text", text)

    def rows(self, encoder: Encoder, source: Iterable[Row] | None = None) -> Iterator[Row]:
        """Each window opens with the BOS, if the model uses one. Its first token is not scored."""
        if (self.length or 0) > encoder.max_length:
            raise ValueError(
                f"task.length is {self.length}, but max_model_len is {encoder.max_length}"
            )
        length = min(self.length or encoder.max_length, encoder.max_length - 1)
        (whole,) = source or self.read()
        enough = self.samples and self.samples * length * MAX_CHARACTERS_PER_TOKEN
        tokens = encoder.prompt(whole.content[:enough]).token_ids
        opening = tokens[:1] if tokens[:1] == [encoder.tokenizer.bos_token_id] else []
        size = max(length - len(opening), 1)
        windows = (
            opening + tokens[at : at + size] for at in range(len(opening), len(tokens), size)
        )
        if len(tokens) < 2:
            raise ValueError(f"{self.input} has one token, and perplexity needs two")
        for number, window in enumerate(islice(windows, self.samples)):
            if len(window) > 1:
                yield Row(number, window, max_tokens=1)

    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        return row, Prompt(row.content)

    def prediction(self, row: Row, request: RequestOutput, sample: CompletionOutput) -> Prediction:
        """The score is the share of tokens that were the model's first choice."""
        fields: Prediction = {"prediction": "", "token_ids": [], "token_logprobs": [], "score": 0.0}
        if sample.error:
            return fields
        positions = zip(request.prompt_token_ids, request.prompt_logprobs or (), strict=True)
        scored = [entries[token] for token, entries in positions if entries]
        return fields | {
            "token_logprobs": [entry.logprob for entry in scored],
            "score": sum(entry.rank == 1 for entry in scored) / len(scored),
        }
