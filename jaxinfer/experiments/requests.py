"""Turns a task's rows into requests for the engine."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxinfer.config import SamplingParams
from jaxinfer.experiments.hashes import hash_of
from jaxinfer.experiments.input_hash import HashedInput
from jaxinfer.experiments.likelihood import Continuation
from jaxinfer.experiments.run_config import LAYER_KEYS, RunConfig
from jaxinfer.experiments.tasks.multiple_choice import MultipleChoice
from jaxinfer.experiments.thinking import for_a_thinking_model
from jaxinfer.outputs import Prompt
from jaxinfer.tasks import Encoder, Model, Row

logger = logging.getLogger(__name__)

# Without a budget, a task that cuts its prompts keeps this share of the context for a thought.
THINKING_SHARE = 0.25


class RowRequest(NamedTuple):
    """A row, with the prompt and the sampling parameters that the engine gets for it."""

    row: Row
    prompt: Prompt
    params: SamplingParams
    continuations: Sequence[Continuation] = ()  # With these, nothing is sampled.

    @property
    def longest_prompt(self) -> Prompt:
        if not self.continuations:
            return self.prompt
        return max(self.continuations, key=lambda each: len(each.token_ids)).after(self.prompt)


class RequestBuilder:
    """Builds the request for each row. `verify` and dry runs use it to ask what a run would."""

    def __init__(self, config: RunConfig, model: Model) -> None:
        self._task = config.task
        self._seed = config.seed
        self._encoder = Encoder(model, config.task.uses_chat)
        sampling = config.sampling
        if sampling is None or config.samples_as_the_model_recommends:
            kept = {key: getattr(sampling, key) for key in LAYER_KEYS} if sampling else {}
            sampling = model.get_default_sampling_params().model_copy(update=kept)
        thinks = config.task.generates and model.config.reasoning_parser != "none"
        if thinks:
            sampling = for_a_thinking_model(sampling)
        elif (sampling.max_tokens or 0) > (sampling.max_answer_tokens or math.inf):
            logger.warning(
                "warning: outputs end at sampling.max_answer_tokens, which is %d; raise that too",
                sampling.max_answer_tokens,
            )
        self.sampling = sampling.model_copy(update={"seed": self._seed})
        self._caps_the_answer = not sampling.max_tokens and (thinks or sampling.max_answer_tokens)
        if self._caps_the_answer and self._encoder.thinks:
            budget = sampling.thinking_token_budget
            default = int(THINKING_SHARE * self._encoder.max_length)
            self._encoder.thinking_room = default if budget is None else budget

    def rows(self, source: HashedInput | None = None) -> Iterator[Row]:
        return self._task.rows(self._encoder, source)

    def build(self, row: Row) -> RowRequest:
        cap = self.sampling.max_tokens or self.sampling.max_answer_tokens or row.max_tokens
        row = dataclasses.replace(row, max_tokens=cap)
        row, prompt = self._task.encode(row, self._encoder, self._seed)
        continuations = []
        if isinstance(self._task, MultipleChoice):
            continuations = self._task.continuations(row, prompt, self._encoder)
        return RowRequest(row, prompt, self.params(row, prompt), continuations)

    def params(self, row: Row, prompt: Prompt) -> SamplingParams:
        # The seed comes from the row's id and not its position, so a shard agrees with the whole.
        seed = int(hash_of([self._seed, str(row.id)])[:16], 16)
        limit = "max_answer_tokens" if self._caps_the_answer else "max_tokens"
        for_row = {"seed": seed, limit: row.max_tokens}
        context_tokens = self.sampling.context_tokens or row.context_tokens
        if context_tokens and not self._task.generates:  # A text's last window may be short.
            context_tokens = min(context_tokens, len(prompt.token_ids))
        for_row["context_tokens"] = context_tokens
        return self.sampling.model_copy(update=for_row)

    def prompt_text(self, request: RowRequest) -> str:
        """Returns the prompt as the model reads it, chat template included."""
        if request.prompt.text is None or "truncated_tokens" in request.row.labels:
            return self._encoder.tokenizer.decode(request.prompt.token_ids)
        return request.prompt.text
