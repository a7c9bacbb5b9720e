"""The settings of speculative decoding, which `LLM` takes as `speculative_config`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from jaxinfer.config.base import Name, Settings

MAX_DRAFT_TOKENS = 16
DEFAULT_DRAFT_TOKENS = 4

Method = Literal["ngram", "draft_model", "mlp_speculator", "mtp"]
Count = Annotated[int, Field(ge=1)]


class Speculation(Settings):
    """The names are vLLM's. Without `method`, the config of `model` says what it is."""

    method: Method | None = None
    model: Name | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, Field(ge=1, le=MAX_DRAFT_TOKENS)] | None = None
    draft_tensor_parallel_size: Count | None = None
    prompt_lookup_min: Count | None = None
    prompt_lookup_max: Annotated[int, Field(ge=1, le=64)] | None = None
    disable_by_batch_size: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_other_spellings(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("model") in ("ngram", "[ngram]"):
            return {"method": "ngram"} | values | {"model": None}
        if isinstance(values, dict) and values.get("method") in ("qwen3_next_mtp", "qwen3_5_mtp"):
            return values | {"method": "mtp"}
        return values

    @model_validator(mode="after")
    def _check_the_methods_keys(self) -> Self:
        if self.method not in ("ngram", "mtp") and not self.model:
            raise ValueError("name a `model` that drafts, or set `method` to 'ngram' or 'mtp'")
        foreign: tuple[str, ...] = ("prompt_lookup_min", "prompt_lookup_max")
        if self.method == "ngram":
            foreign = ("model", "revision", "draft_tensor_parallel_size")
        elif self.method == "mtp":
            foreign += ("model", "revision", "draft_tensor_parallel_size")
        if given := [key for key in foreign if getattr(self, key)]:
            raise ValueError(f"{given[0]} does not apply to {self.method or 'a draft model'}")
        if not self.lookup_sizes:
            raise ValueError(
                f"prompt_lookup_min {self.prompt_lookup_min} exceeds prompt_lookup_max "
                f"{self.prompt_lookup_max}"
            )
        return self

    @property
    def lookup_sizes(self) -> range:
        """Returns the n-gram sizes to look up, longest first."""
        longest = self.prompt_lookup_max or max(4, self.prompt_lookup_min or 0)
        shortest = self.prompt_lookup_min or min(2, longest)
        return range(longest, shortest - 1, -1)
