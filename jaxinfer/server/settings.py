"""The server's own settings, and its fixed limits."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from jaxinfer.config import Positive, Seed
from jaxinfer.validation import ONE_OR_MANY, Name, Settings

MAX_DEPTH = 64  # of a body's JSON
MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_N = 128
MAX_SEQUENCES = 1024  # prompts times samples
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_SCHEMA_CHARACTERS = 128 << 10
MAX_STRICT_REFERENCES = 40  # in one tool; each pair can double the time to check a call
MAX_PROMPT_LOGPROBS, MAX_OUTPUT_LOGPROBS = 1 << 20, 4 << 20

# YAML reads a key or a name of digits as a number.
_Word = Annotated[Name, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
_Words = Annotated[list[_Word], ONE_OR_MANY]


class ServerSettings(Settings):
    host: Name = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="0 takes any free one")
    api_key: _Words = Field(
        [], description="required by every route but /health; also from JAXINFER_API_KEY"
    )
    served_model_name: _Words = Field([], description="what requests call the model")
    seed: Seed | None = Field(None, description="for requests that have none (default: random)")
    max_body_bytes: Positive = Field(8 << 20, description="a larger request gets a 413")
    max_queued_requests: int = Field(
        2048, ge=0, description="samples that may wait for a place; more get a 429"
    )
    shutdown_timeout: float = Field(300, ge=0, description="seconds to drain for after SIGTERM")
    enable_log_requests: bool = Field(False, description="log each prompt")
    disable_log_stats: bool = Field(False, description="no throughput line every few seconds")
    disable_uvicorn_access_log: bool = Field(False, description="no line for each request")
