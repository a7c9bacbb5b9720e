"""The settings of constrained decoding, which `SamplingParams` takes as `structured_outputs`."""

import json
import warnings
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, JsonValue, field_validator, model_validator

from jaxinfer.config.base import Settings

_KINDS = ("json", "json_object", "regex", "choice")

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "json"')  # It hides only a deprecated method.

    class StructuredOutputsParams(Settings):
        """The form that an output must have. The names are vLLM's; give one of the first four."""

        json: dict[str, JsonValue] | None = None  # type: ignore[assignment]
        json_object: bool | None = None
        regex: str | None = None
        choice: Annotated[list[str], Field(min_length=1)] | None = None
        whitespace_pattern: str | None = None
        disable_any_whitespace: bool = True  # This has no effect, since spacing is never free.

        @field_validator("json", mode="before")
        @classmethod
        def _read_schema(cls, value: Any) -> Any:
            if isinstance(value, type) and issubclass(value, BaseModel):
                return value.model_json_schema()
            try:
                return json.loads(value) if isinstance(value, str) else value
            except (ValueError, RecursionError) as error:
                raise ValueError(f"the schema is not valid JSON: {error}") from None

        @model_validator(mode="after")
        def _check_one_kind(self) -> Self:
            given = [kind for kind in _KINDS if getattr(self, kind) not in (None, False)]
            if len(given) != 1:
                found = " and ".join(given) or "none"
                raise ValueError(f"give one of {', '.join(_KINDS)}, not {found}")
            if self.whitespace_pattern is not None and not given[0].startswith("json"):
                raise ValueError(f"whitespace_pattern does not apply to {given[0]}")
            return self
