"""What `jaxinfer verify` takes, and what it reports."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from jaxinfer.config import Positive
from jaxinfer.validation import Name, Settings, Size

DEFAULT_LENGTH, LONGEST_DEFAULT_EDGE = 2048, 8192
Status = Literal["ok", "note", "warning", "FAILED"]


class VerifySettings(Settings):
    prompt: list[Name] = Field([], description="your own prompts")
    input: Name | None = Field(None, description="or a file of them, as for the generate task")
    samples: Annotated[Positive, Field(le=1000)] = Field(
        3, description="the most from a file or task"
    )
    chat: bool = Field(True, description="put prompts through the chat template")
    max_tokens: Positive | None = Field(None, description="of each answer; by default 256")
    max_length: Annotated[Size, Field(ge=16)] | None = Field(
        None,
        description=f"the longest sequence to check; by default {DEFAULT_LENGTH}, or past the "
        f"last edge up to {LONGEST_DEFAULT_EDGE}",
    )
    reference: Literal["auto", "transformers", "plain"] = "auto"
    output_json: Name | None = Field(None, description="a file for the report")

    @field_validator("prompt", mode="before")
    @classmethod
    def _accept_one(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Finding:
    section: Literal["set-up", "numbers", "answers", "cause"]
    check: str
    status: Status
    detail: str
    values: dict[str, Any] = field(default_factory=dict)
