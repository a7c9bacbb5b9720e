"""vLLM's names for the two kinds of prompt. Both are plain dicts."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # It is only copied to the output.
    cache_salt: NotRequired[str]
