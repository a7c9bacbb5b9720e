"""How the outputs of one request end, are constrained, and are turned into text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxinfer.config import SamplingParams
from jaxinfer.engine.state_collector import StateCollector
from jaxinfer.outputs import Prompt
from jaxinfer.text.bad_words import TokenBans
from jaxinfer.text.harmony.channels import Channels
from jaxinfer.text.harmony.constraint import ChannelConstraint
from jaxinfer.text.harmony.prompt import PromptChannel
from jaxinfer.text.marker_masks import MarkerMasks
from jaxinfer.text.output_text import OutputText
from jaxinfer.text.prompt_thought import PromptThought
from jaxinfer.text.thought import Splitter, Thought
from jaxinfer.text.thought_constraint import ThoughtConstraint, allows_gap
from jaxinfer.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxinfer.text.grammar import Grammar


@dataclass(frozen=True)
class OutputRules:
    """All outputs of a request share these, and each gets its own state from the methods."""

    prompt: Prompt
    vocabulary: Vocabulary | None
    eos_ids: frozenset[int]  # There are none with `ignore_eos`.
    stop_words: tuple[str, ...]  # The chat template's, which end a turn as those tokens do.
    grammar: "Grammar | None" = None
    thinking: PromptThought | PromptChannel | None = None
    marker_masks: MarkerMasks | None = None
    bans: TokenBans | None = None
    state_columns: Mapping[int, int] | None = None  # See `StateCollector`.

    def new_states(self, params: SamplingParams) -> StateCollector | None:
        if not self.state_columns:
            return None
        return StateCollector(self.state_columns, params.hidden_states_pooling)

    def new_thought(self) -> Splitter | None:
        if not (self.thinking and self.marker_masks):
            return None
        if isinstance(self.thinking, PromptChannel):
            return Channels(self.thinking)
        has_gap = allows_gap(self.grammar, self.marker_masks)
        return Thought(self.thinking, has_gap)

    def new_text(self, params: SamplingParams, thought: Splitter | None) -> OutputText:
        answer_stops = []
        if self.thinking and not params.stop_in_reasoning:
            # A stop that names the end marker can only be meant for the thought.
            answer_stops = [stop for stop in params.stop if self.thinking.form.end not in stop]
        if answer_stops or self.stop_words:
            stops = [stop for stop in params.stop if stop not in answer_stops]
            params = params.model_copy(update={"stop": [*stops, *self.stop_words]})
        return OutputText(self.vocabulary, params, thought, answer_stops, self.prompt.visible_ids)

    def new_constraint(
        self, params: SamplingParams, thought: Splitter | None
    ) -> "Grammar | ThoughtConstraint | ChannelConstraint | None":
        budget = params.thinking_token_budget
        if not (thought and self.thinking and self.marker_masks):
            return self.grammar and self.grammar.copy()
        if budget is not None:
            budget -= self.thinking.num_tokens
        elif not self.grammar:
            return None
        limits = self.marker_masks, self.grammar, budget, self.eos_ids
        if isinstance(thought, Channels):
            return ChannelConstraint(thought, *limits, self.prompt.call_grammar is not None)
        assert isinstance(thought, Thought)
        return ThoughtConstraint(thought, *limits)
