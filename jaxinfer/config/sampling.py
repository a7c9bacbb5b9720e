"""What a user can set for a request."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from jaxinfer.config.base import Positive, Seed, Settings, Size, name_of_code
from jaxinfer.config.steering import SteeringVector
from jaxinfer.config.structured_outputs import StructuredOutputsParams

MAX_LOGPROBS = 20
ALL_LOGPROBS = -1  # As a count, it asks for the whole vocabulary.
MAX_SAMPLES = 16384

TokenId = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=ALL_LOGPROBS, le=MAX_LOGPROBS)]


class SamplingParams(Settings):
    """How to continue a prompt. The names and meanings are vLLM's."""

    n: Size = Field(default=1, ge=1, le=MAX_SAMPLES)
    best_of: Annotated[Size, Field(ge=1, le=MAX_SAMPLES)] | None = None
    seed: Seed | None = None
    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, gt=0)
    logit_bias: dict[TokenId, float] | None = None
    allowed_token_ids: Annotated[list[TokenId], Field(min_length=1)] | None = None
    bad_words: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    logits_processors: list[Callable[..., Any]] = Field(default=[])
    max_tokens: Positive | None = None
    min_tokens: Size = Field(default=0, ge=0)
    thinking_token_budget: Annotated[Size, Field(ge=-1)] | None = None
    max_answer_tokens: Positive | None = None
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    stop_token_ids: list[TokenId] = Field(default=[])
    stop_in_reasoning: bool = True
    stop_on_repetition: bool = False
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    prompt_logprobs_start: Size = Field(default=0, ge=0)
    context_tokens: Positive | None = None  # The rest of the prompt is attended as an output is.
    structured_outputs: StructuredOutputsParams | None = None
    hidden_states: list[int] = Field(default=[])
    hidden_states_pooling: Literal["last", "mean"] | None = None
    steering: list[SteeringVector] = Field(default=[])

    @field_validator("logits_processors", "steering", mode="before")
    @classmethod
    def _accept_one_object(cls, value: Any) -> Any:
        is_one = callable(value) or isinstance(value, dict | SteeringVector)
        return [] if value is None else [value] if is_one else value

    @field_serializer("logits_processors", when_used="json")
    def _name_processors(self, value: list[Any]) -> list[str]:
        return list(map(name_of_code, value))

    @field_validator("stop", "stop_token_ids", "bad_words", "hidden_states", mode="before")
    @classmethod
    def _accept_one_or_none(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str | int) else value

    @field_validator("hidden_states", mode="before")
    @classmethod
    def _true_is_no_layer(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("name the layers, as in [0, -1]")
        return value

    @field_validator("seed", "thinking_token_budget")
    @classmethod
    def _minus_one_is_none(cls, value: int | None) -> int | None:
        return None if value == -1 else value

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens {self.min_tokens} exceeds max_tokens {self.max_tokens}")
        if self.max_answer_tokens is not None and self.min_tokens > self.max_answer_tokens:
            raise ValueError(
                f"min_tokens {self.min_tokens} exceeds max_answer_tokens {self.max_answer_tokens}"
            )
        if self.best_of is not None and self.best_of < self.n:
            raise ValueError(f"best_of {self.best_of} is less than n {self.n}")
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; use stop_token_ids")
        if self.hidden_states_pooling and not self.hidden_states:
            raise ValueError("hidden_states_pooling needs hidden_states, which names the layers")
        return self

    def context_length(self, prompt_length: int) -> int:
        """Sparse prefill ends here, and eviction and sparse decode begin."""
        return min(self.context_tokens or prompt_length, prompt_length)

    def clone(self) -> Self:
        """The copy has the same logits processors and steering vectors, in lists of its own."""
        shared = {"logits_processors", "steering"}
        values = self.model_dump(exclude_defaults=True, exclude=shared, warnings=False)
        values |= {name: items for name in shared if (items := getattr(self, name))}
        return type(self)(**values)


class BeamSearchParams(Settings):
    """The names are vLLM's, and `early_stopping` is transformers'."""

    beam_width: Positive
    max_tokens: Positive
    ignore_eos: bool = False
    temperature: float = Field(default=0.0, ge=0, le=0)  # A search does not sample.
    length_penalty: float = Field(default=1.0, ge=-10, le=10)
    early_stopping: bool | Literal["never"] = False
    include_stop_str_in_output: bool = False

    def __init__(self, *in_order: Any, **values: Any) -> None:
        """As in vLLM, `beam_width` and `max_tokens` may be given by position."""
        if len(in_order) > 2:
            raise ValueError("name the arguments after beam_width and max_tokens")
        super().__init__(
            **dict(zip(("beam_width", "max_tokens"), in_order, strict=False)), **values
        )


def adjusts_logits(params: SamplingParams) -> bool:
    """Whether sampling needs the sequence's token counts or biases."""
    return bool(
        params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
        or params.logit_bias
    )
