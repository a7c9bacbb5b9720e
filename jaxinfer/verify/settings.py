"""What `jaxinfer verify` takes."""

from typing import Annotated, Literal

from pydantic import Field

from jaxinfer.config import Positive
from jaxinfer.validation import ONE_OR_MANY, Name, Settings, Size

DEFAULT_LENGTH, LONGEST_DEFAULT_EDGE = 2048, 8192


class VerifySettings(Settings):
    prompt: Annotated[list[Name], ONE_OR_MANY] = Field([], description="your own prompts")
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
