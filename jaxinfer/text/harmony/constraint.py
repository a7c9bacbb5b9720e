"""Which tokens may come next in a Harmony turn that has a grammar or a thinking budget."""

import sys
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxinfer.text.harmony.channels import Channels
from jaxinfer.text.harmony.markup import ANALYSIS, CHANNEL, COMMENTARY, FINAL, ROLE, START, Part
from jaxinfer.text.marker_masks import MarkerMasks, all_but, allowed_by

if TYPE_CHECKING:
    from jaxinfer.text.grammar import Grammar


class ChannelConstraint:
    """It stands in for a `Grammar`, and steers the headers that the output's `Channels` read.

    A spent budget ends the thought and allows no other. A grammar allows at most one thought, and
    then binds the next message.
    """

    def __init__(
        self,
        channels: Channels,
        masks: MarkerMasks,
        grammar: "Grammar | None",
        budget: int | None,
        stop_ids: Collection[int],
        grammar_has_header: bool,
    ) -> None:
        """A call's grammar starts after the role, since the header names the tool.

        Any other grammar is for the body of a final message.
        """
        self._channels = channels
        self._masks = masks
        self._first_grammar = grammar
        self._budget = sys.maxsize if budget is None else budget
        self._stop_ids = stop_ids
        self._grammar_has_header = grammar_has_header
        self._grammar: Grammar | None = None
        self._part = channels.part
        self._has_answered = False
        self._update_mask()

    @property
    def is_complete(self) -> bool:
        return bool(self._grammar and self._grammar.is_complete)

    @property
    def num_free_tokens(self) -> int:
        """So many of the next tokens surely have no mask."""
        if self._first_grammar:
            return 0
        if self._has_answered:
            return sys.maxsize
        return max(self._budget, self.banned is None)

    def add(self, token: int, cumulative_logprob: float) -> None:
        """Advances by a token that the channels have taken already."""
        if self._grammar and self._grammar.allows(token):
            self._grammar.add(token)
        else:
            self._grammar = None  # The token has chosen a thought over the call.
        if self._part is Part.THOUGHT:
            has_ended = self._channels.part is not Part.THOUGHT
            self._budget = 0 if has_ended and self._first_grammar else self._budget - 1
        self._part = self._channels.part
        self._update_mask()

    def _update_mask(self) -> None:
        self._has_answered |= self._part in (Part.CALL, Part.FINAL)
        if self._part is Part.THOUGHT and not self._has_answered:
            self.banned = self._banned_in_thought()
            return
        rests = self._rests_of_headers()
        is_at_call = self._grammar_has_header and self._channels.header == ROLE
        if self._first_grammar and not self._grammar and (is_at_call or not rests):
            self._grammar = self._first_grammar.copy()
        choices = [self._masks.longest_spelling(rest.encode()) for rest in rests]
        if self._grammar:
            choices.append(allowed_by(self._grammar))
        self.banned = all_but(np.bitwise_or.reduce(choices)) if choices else None

    def _banned_in_thought(self) -> bytes | None:
        if self._budget <= 0:
            return all_but(self._masks.closing(b""))
        return self._other_ways_out if self._first_grammar else None

    @cached_property
    def _other_ways_out(self) -> bytes:
        """An output that stops has the form that was asked for, so its thought ends properly."""
        masks = self._masks
        headers = masks.spelling(START.encode()) | masks.spelling(CHANNEL.encode())
        return (headers | masks.of(self._stop_ids)).tobytes()

    def _rests_of_headers(self) -> list[str]:
        """Returns what is left to write of each header that may come, or nothing if any may."""
        if self._part is not Part.HEADER or self._has_answered:
            return []
        may_think = self._budget > 0
        if self._first_grammar:
            endings = ["" if self._grammar_has_header else FINAL] + [ANALYSIS] * may_think
        else:
            endings = [] if may_think else [FINAL, COMMENTARY]
        begun = self._channels.header
        headers = [ROLE + ending for ending in endings]
        return [text[len(begun) :] for text in headers if text.startswith(begun) and text != begun]
