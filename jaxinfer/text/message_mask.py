"""Hiding from a chat template whatever could become a control token in a conversation's text."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer.text.control_tokens import ControlTokens

# Rare CJK ideographs have no case and are printable, so filters and `repr` leave them alone.
_FIRST_STAND_IN = 0x20000
# An assistant's text may hold its reasoning and calls as the model wrote them, markers and all.
_ASSISTANT_DATA = ("name", "tool_calls")
_OPTIONS_WITH_TEXT = ("tools", "documents")


class MessageMask:
    """Replaces the brackets in a conversation's text with characters that its prompt lacks.

    However a template then trims, splits or joins that text, every control token in the result is
    one that the template or an assistant wrote.
    """

    def __init__(self, controls: ControlTokens, prompt: str) -> None:
        self._controls = controls
        used = set(prompt)
        candidates = map(chr, range(_FIRST_STAND_IN, sys.maxunicode + 1))
        self._unused = (char for char in candidates if char not in used)
        self.stand_ins: dict[str, str] = {}

    def hide(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Return masked copies of the messages and of the template's options."""
        try:
            masked_messages = [self._hide_in_message(message) for message in messages]
            masked = {key: self._hide(options[key]) for key in _OPTIONS_WITH_TEXT if key in options}
        except RecursionError:
            raise ValueError("a message or a tool is nested too deeply") from None
        return masked_messages, {**options, **masked}

    def restore(self, text: str) -> str:
        """Put the original characters back into a rendered prompt, also where they are JSON."""
        for char, stand_in in self.stand_ins.items():
            as_ascii_json = json.dumps(stand_in)[1:-1]
            text = text.replace(stand_in, char).replace(as_ascii_json, json.dumps(char)[1:-1])
        return text

    def _hide_in_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        role = message["role"]
        fields = message.keys() & _ASSISTANT_DATA if role == "assistant" else message.keys()
        masked = {key: self._hide(message[key]) for key in fields - {"role"}}
        # A template may rightly turn the role `user` into `<|user|>`.
        return {**message, **masked, "role": self._hide_edges(role)}

    def _hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self._hide(item) for item in value)
        if not isinstance(value, str):
            return value
        if self._controls.is_name(value):
            return re.sub(r"\S", self._stand_in, value)
        return self._hide_edges(value)

    def _hide_edges(self, text: str) -> str:
        return self._controls.edge_pattern.sub(self._stand_in, text)

    def _stand_in(self, char: re.Match[str]) -> str:
        if char[0] not in self.stand_ins:
            self.stand_ins[char[0]] = next(self._unused)
        return self.stand_ins[char[0]]
