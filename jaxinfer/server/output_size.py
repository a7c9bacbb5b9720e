"""Limits on the logprobs, hidden states and steering that a request keeps in memory."""

from jaxinfer.config.sampling import ALL_LOGPROBS
from jaxinfer.engine.background_engine import BackgroundEngine
from jaxinfer.outputs import Prompt
from jaxinfer.server import options
from jaxinfer.server.errors import ApiError
from jaxinfer.server.protocol import GenerationRequest, Json
from jaxinfer.server.settings import (
    MAX_HIDDEN_VALUES,
    MAX_OUTPUT_LOGPROBS,
    MAX_PROMPT_LOGPROBS,
    MAX_STEERING_VALUES,
)


class OutputSize:
    """Refuses a request that would exceed a limit if its outputs ran to their longest."""

    def __init__(self, llm: BackgroundEngine, max_logprobs: int) -> None:
        self._llm = llm
        self._max_logprobs = max_logprobs

    def check(self, request: GenerationRequest, prompts: list[Prompt], overrides: Json) -> None:
        llm = self._llm
        max_tokens = options.max_tokens(request, llm.default_sampling, overrides)
        # Each choice repeats what belongs to its prompt.
        prompt_tokens = request.n * sum(len(prompt.token_ids) for prompt in prompts)
        longest = sum(max_tokens or llm.longest_output(prompt) for prompt in prompts)
        output_tokens = request.samples * longest

        count = prompt_tokens * self._entries_per_token(overrides["prompt_logprobs"])
        _check_count("logprobs", count, MAX_PROMPT_LOGPROBS, "send fewer prompt tokens")
        count = output_tokens * self._entries_per_token(overrides["logprobs"])
        _check_count("logprobs", count, MAX_OUTPUT_LOGPROBS, "lower max_tokens or n")

        count = len(prompts) * sum(len(steering.vector) for steering in request.steering)
        _check_count("steering", count, MAX_STEERING_VALUES, "send fewer prompts or vectors")

        rows = prompt_tokens + output_tokens
        advice = "set hidden_states_pooling, or ask for fewer layers or tokens"
        if request.hidden_states_pooling:
            rows = len(prompts) * (request.n + request.samples)
            advice = "ask for fewer layers, prompts or samples"
        count = rows * len(request.hidden_states) * llm.hidden_size
        _check_count("hidden_states", count, MAX_HIDDEN_VALUES, advice)

    def _entries_per_token(self, num_top: int | None) -> int:
        if num_top is None:
            return 0
        if self._max_logprobs != ALL_LOGPROBS and not 0 <= num_top <= self._max_logprobs:
            message = (
                f"logprobs: this server gives up to {self._max_logprobs} for a token, not "
                f"{num_top}; it sets that with --max-logprobs"
            )
            raise ApiError(400, message, "logprobs")
        return self._llm.vocab_size if num_top == ALL_LOGPROBS else 1 + num_top


def _check_count(field: str, count: int, limit: int, advice: str) -> None:
    if count > limit:
        message = f"{field}: that is up to {count}, and the limit is {limit}; {advice}"
        raise ApiError(400, message, field)
