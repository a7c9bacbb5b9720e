"""Turning prompts and conversations into token ids."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from jaxinfer.outputs import Prompt
from jaxinfer.text.chat_renderer import ChatRenderer
from jaxinfer.text.chat_template import ChatTemplate, check_template_variables, read_chat_template
from jaxinfer.text.control_tokens import ControlTokens
from jaxinfer.text.harmony.prompt import PromptChannel, read_prompt_channel
from jaxinfer.text.message_mask import MessageMask
from jaxinfer.text.messages import Conversation, plain_messages
from jaxinfer.text.prompt_thought import PromptThought, read_prompt_thought
from jaxinfer.text.reasoning_formats import HARMONY, find_reasoning_format
from jaxinfer.text.template_date import on_date
from jaxinfer.text.token_count import require_room
from jaxinfer.text.tokenizer_files import load_tokenizer
from jaxinfer.text.tool_calls.markers import marker_ids
from jaxinfer.text.tool_calls.template_probe import WITH_A_TOOL, ToolSupport, family_named
from jaxinfer.text.turn_ends import find_turn_ends
from jaxinfer.text.vocabulary import Vocabulary

MAX_CACHED_TEMPLATES = 8


class Tokenizer:
    """A model's transformers tokenizer (`hf`), with its chat template and length limit."""

    def __init__(
        self,
        folder: Path,
        max_length: int,
        chat_template: str | None = None,
        special_tokens_in_messages: bool = False,
        default_options: Mapping[str, Any] | None = None,
        reasoning_parser: str = "auto",
        tool_call_parser: str = "auto",
        date: str | None = None,
    ) -> None:
        self.hf = load_tokenizer(folder)
        self.vocabulary = Vocabulary(self.hf)
        self._max_length = max_length
        self._special_tokens_in_messages = special_tokens_in_messages
        self._template = read_chat_template(chat_template) if chat_template else None
        self._default_options = default_options or {}
        check_template_variables("default_chat_template_kwargs", self._default_options)
        self._end_of_turn_ids: dict[ChatTemplate | None, frozenset[int]] = {}
        self._control_tokens = lru_cache(MAX_CACHED_TEMPLATES)(
            partial(ControlTokens, self.hf, self.vocabulary.special)
        )
        if self._template:
            self.hf.chat_template = self._template.jinja
        self._date = date
        self.hf.chat_template = on_date(self.hf.chat_template, date)
        self.reasoning_format = find_reasoning_format(
            reasoning_parser, str(self.hf.chat_template), set(self.vocabulary.added.values())
        )
        self._call_family = family_named(tool_call_parser)
        self._renderer = lru_cache(MAX_CACHED_TEMPLATES)(self._new_renderer)
        # A broken template fails here, and not at the first request. Some only work with tools.
        chat = [{"role": "user", "content": "a"}]
        if self._template and not self._renderer(self._template).try_to_render(chat, WITH_A_TOOL):
            self.encode_chat(chat)
        self.stop_ids = self.end_of_turn() | ({self.hf.eos_token_id} - {None})

    def encode(
        self, text: str, add_special_tokens: bool = True, any_length: bool = False
    ) -> list[int]:
        """Tokenize a prompt. A text far beyond the limit is refused, unless `any_length`."""
        self._check_text(text, any_length)
        if self._starts_with_bos(text):
            add_special_tokens = False  # The tokenizer would add a second BOS.
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(
        self,
        messages: Conversation,
        chat_template: str | None = None,
        options: Mapping[str, Any] | None = None,
        answer_prefix: str = "",
        any_length: bool = False,
    ) -> Prompt:
        """Render a conversation with the chat template, and tokenize it.

        Control tokens that a message's text spells stay text, unless `special_tokens_in_messages`
        is set. `options` are the template's variables, and `answer_prefix` starts the answer.
        """
        template = read_chat_template(chat_template) if chat_template else self._template
        render = self._renderer(template).render
        messages = plain_messages(messages)
        options = {**self._default_options, **(options or {})}
        text = self._begin_answer(render(messages, options), answer_prefix)
        self._check_text(text, any_length)
        if self._special_tokens_in_messages:
            return self._parsed_prompt(text, template)

        # A second rendering, with the messages masked, shows which control tokens are meant.
        controls = self._control_tokens(self._source(template))
        mask = MessageMask(controls, text)
        masked_messages, masked_options = mask.hide(messages, options)
        masked = text
        if mask.stand_ins:
            masked = self._begin_answer(render(masked_messages, masked_options), answer_prefix)
        intended = controls.pattern.findall(masked)
        if controls.pattern.findall(text) == intended:
            prompt = self._parsed_prompt(text, template)
            # A normalizer can still make a control token of text that does not spell it.
            allowed = [controls.ids[token] for token in intended]
            if self._adds_bos(text, template):
                allowed += self.hf.encode("")
            if controls.only_has(prompt.token_ids, allowed):
                return prompt
        return self._literal_prompt(masked, mask, controls, template, any_length)

    def encode_any(self, prompt: str | Conversation, answer_prefix: str) -> Prompt:
        """Tokenize text or a conversation, of any length."""
        if isinstance(prompt, str):
            text = prompt + answer_prefix
            return Prompt(self.encode(text, any_length=True), text)
        return self.encode_chat(prompt, answer_prefix=answer_prefix, any_length=True)

    @property
    def tool_support(self) -> ToolSupport:
        return self._renderer(self._template).tool_support

    @cached_property
    def call_markers(self) -> dict[str, int]:
        return marker_ids(self.tool_support.read_formats, self.reasoning_format, self.vocabulary)

    def thought_after(self, token_ids: list[int]) -> PromptThought | PromptChannel | None:
        """Returns None if the output of this prompt cannot hold a thought."""
        if not (form := self.reasoning_format):
            return None
        if form is HARMONY:
            return read_prompt_channel(form, token_ids, self.vocabulary)
        return read_prompt_thought(form, token_ids, self.vocabulary, self._turn_ids)

    @cached_property
    def _turn_ids(self) -> frozenset[int]:
        """The control tokens, without those that mark a thought."""
        form = self.reasoning_format
        controls = self._control_tokens(str(self.hf.chat_template)).ids
        return frozenset(
            token for text, token in controls.items() if not (form and form.is_part_of_marker(text))
        ) - {self.hf.unk_token_id}

    def _parsed_prompt(self, text: str, template: ChatTemplate | None) -> Prompt:
        """Tokenize as transformers does, where every spelled control token is that token."""
        text = self._with_one_bos(text)
        token_ids = self.hf.encode(
            text, add_special_tokens=self._adds_bos(text, template), verbose=False
        )
        return self._make_prompt(token_ids, text, template)

    def _literal_prompt(
        self,
        masked: str,
        mask: MessageMask,
        controls: ControlTokens,
        template: ChatTemplate | None,
        any_length: bool,
    ) -> Prompt:
        """Tokenize so that only the control tokens in the masked text become those tokens."""
        masked = self._with_one_bos(masked)
        encoder = controls.literal_encoder
        aliased = mask.restore(controls.pattern.sub(encoder.alias, masked))
        if not any_length:
            require_room(encoder.backend, aliased, self._max_length)
        token_ids = encoder.encode(aliased, self._adds_bos(masked, template))
        return self._make_prompt(token_ids, mask.restore(masked), template)

    def _make_prompt(
        self, token_ids: list[int], text: str, template: ChatTemplate | None
    ) -> Prompt:
        stop_words = template.stop_words if template else ()
        return Prompt(token_ids, text, self.end_of_turn(template), stop_words)

    def _check_text(self, text: str, any_length: bool) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt has a lone surrogate at index {error.start}") from None
        if not any_length:
            require_room(self.hf.backend_tokenizer, text, self._max_length)

    def _adds_bos(self, text: str, template: ChatTemplate | None) -> bool:
        return bool(template and not template.writes_own_bos) and not self._starts_with_bos(text)

    def _starts_with_bos(self, text: str) -> bool:
        return bool(self.hf.bos_token) and text.startswith(self.hf.bos_token)

    def _with_one_bos(self, text: str) -> str:
        if not self.hf.bos_token:
            return text
        bos = re.escape(self.hf.bos_token)
        return re.sub(f"^(?:{bos}(?={bos}))++", "", text)

    def _new_renderer(self, template: ChatTemplate | None) -> ChatRenderer:
        jinja = on_date(template.jinja, self._date) if template else None
        return ChatRenderer(self.hf, jinja, self.reasoning_format, self._call_family)

    def end_of_turn(self, template: ChatTemplate | None = None) -> frozenset[int]:
        """Return the ids of the added tokens with which the template ends an assistant's turn."""
        template = template or self._template
        if template not in self._end_of_turn_ids:
            self._end_of_turn_ids[template] = find_turn_ends(
                self._source(template),
                self._renderer(template).try_to_render,
                self.vocabulary.added,
            )
        return self._end_of_turn_ids[template]

    def _source(self, template: ChatTemplate | None) -> str:
        return template.jinja if template else str(self.hf.chat_template)

    def _begin_answer(self, prompt: str, prefix: str) -> str:
        form = self.reasoning_format
        return form.begin_answer(prompt, prefix) if form else prompt + prefix
