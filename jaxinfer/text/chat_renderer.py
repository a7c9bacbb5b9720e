"""Rendering a conversation as text, with one chat template."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from jaxinfer.text.messages import Message, with_thought_chunk
from jaxinfer.text.reasoning_formats import ReasoningFormat
from jaxinfer.text.tool_calls.history import (
    adapt_history,
    has_tool_turns,
    with_descriptions,
    written_calls,
)
from jaxinfer.text.tool_calls.template_probe import ToolSupport, probe_template
from jaxinfer.utils.errors import first_line


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Any,
        jinja: str | None,
        reasoning: ReasoningFormat | None,
        call_family: str | None,
    ) -> None:
        """Without `jinja`, the template is the tokenizer's own."""
        self._tokenizer = tokenizer
        self._jinja = jinja
        self._reasoning = reasoning
        self._call_family = call_family

    @cached_property
    def tool_support(self) -> ToolSupport:
        added = [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        clues = "\n".join([str(self._jinja or self._tokenizer.chat_template), *added])
        return probe_template(self.try_to_render, clues, self._call_family)

    @cached_property
    def _reads_thought_chunks(self) -> bool:
        user = {"role": "user", "content": "a"}
        turn = with_thought_chunk({"role": "assistant", "reasoning": "b", "content": "c"})
        form = self._reasoning
        return bool(
            form and f"{form.start}b{form.end}" in self.try_to_render([user, turn, user], {})
        )

    def render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        last = messages[-1]
        is_continued = options.get("continue_final_message") and last["role"] == "assistant"
        if not is_continued or len(messages) == 1:
            return self._render_turns(messages, options)
        if last["content"] and not last.get("tool_calls") and not self._has_thought(last):
            # The template knows best what goes before a plain answer, if it prints that whole.
            with suppress(ValueError):
                return self._render_turns(messages, options)
        new_turn = {"add_generation_prompt": True, "continue_final_message": False}
        return self._continue(self._render_turns(messages[:-1], {**options, **new_turn}), last)

    def try_to_render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        """Applies the template to the messages as they are, and returns "" if it fails."""
        try:
            return self._apply(messages, options)
        except ValueError:
            return ""

    def _render_turns(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        if has_tool_turns(messages):
            messages = adapt_history(messages, self.tool_support)
        if self._reads_thought_chunks:
            messages = list(map(with_thought_chunk, messages))
        if options.get("tools") and self.tool_support.needs_descriptions:
            options = {**options, "tools": with_descriptions(options["tools"])}
        return self._apply(messages, options)

    def _apply(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        if not self._jinja and not self._tokenizer.chat_template:
            raise ValueError(
                "this model has no chat template, so it may be a base model that only continues "
                "text; give it a plain prompt, or pass a template as `chat_template`"
            )
        options = {"add_generation_prompt": True, **options}
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._jinja, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template failed: {first_line(error)}") from None

    def _has_thought(self, turn: Message) -> bool:
        form = self._reasoning
        content = turn["content"]
        return bool(
            form and (turn.get("reasoning") or form.start in content or form.end in content)
        )

    def _continue(self, prompt: str, turn: Message) -> str:
        """Writes the turn as the model did. Templates drop its thought, or close it too early."""
        calls = written_calls(turn, self.tool_support) if turn.get("tool_calls") else ""
        if form := self._reasoning:
            return form.continue_turn(prompt, turn.get("reasoning") or "", turn["content"], calls)
        return prompt + "\n".join(filter(None, [turn["content"], calls]))
