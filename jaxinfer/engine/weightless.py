"""The part of a model that makes prompts, for a dry run. No weight is downloaded or read."""

from typing import Any

from jaxinfer.checkpoint.adapters.peft_files import split_off_adapter
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.engine.startup import load_tokenizer
from jaxinfer.outputs import Prompt
from jaxinfer.text.harmony.prompt import PromptChannel
from jaxinfer.text.messages import Conversation
from jaxinfer.text.prompt_thought import PromptThought


class WeightlessModel:
    """Its methods give what those of an `LLM` with the same settings would."""

    def __init__(self, config: EngineConfig) -> None:
        base, _ = split_off_adapter(config)
        self._checkpoint = Checkpoint(base)
        tokenizer = load_tokenizer(base, self._checkpoint)
        if tokenizer is None:
            raise ValueError(f"{config.model} has no tokenizer; name one with engine.tokenizer")
        self._tokenizer = tokenizer
        form = tokenizer.reasoning_format
        decided = {
            "max_model_len": self._checkpoint.spec.max_length,
            "reasoning_parser": form.name if form else "none",
        }
        self.config = config.model_copy(update=decided)

    def tokenize(self, prompt: str | Conversation, *, answer_prefix: str = "") -> Prompt:
        return self._tokenizer.encode_any(prompt, answer_prefix)

    def thought_after(self, prompt: Prompt) -> PromptThought | PromptChannel | None:
        return self._tokenizer.thought_after(prompt.token_ids)

    def get_tokenizer(self) -> Any:
        return self._tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        return self._checkpoint.default_sampling()
