"""Which tokens may come next in an output that can think: its grammar waits for the answer, and
its budget closes the thought."""

import math
import sys
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxinfer.text.marker_masks import MarkerMasks, all_but, allowed_by
from jaxinfer.text.thought import Phase, Thought

if TYPE_CHECKING:
    from jaxinfer.text.grammar import Grammar

# A grammar leaves so few tokens that a model which never thinks may pick the start marker. It would
# not know how to end that thought, so one that it found less likely than this is closed at once.
MIN_OPENING_LOGPROB = math.log(0.01)


def allows_gap(grammar: "Grammar | None", masks: MarkerMasks) -> bool:
    """White space after the thought is dropped, unless the grammar's own text may start with it."""
    return not grammar or not (allowed_by(grammar) & masks.starting_blank).any()


class ThoughtConstraint:
    """It stands in for a `Grammar`, and reads the phase from the output's `Thought`."""

    def __init__(
        self,
        thought: Thought,
        masks: MarkerMasks,
        grammar: "Grammar | None",
        budget: int | None,
        stop_ids: Collection[int],
    ) -> None:
        """`grammar` is at its start, and stays there. `budget` is what the prompt has left."""
        self._thought = thought
        self._masks = masks
        self._first_grammar = grammar
        self._budget = budget
        self._stop_ids = stop_ids
        self._phase = thought.phase
        self._grammar = grammar.copy() if grammar and self._phase is Phase.UNDECIDED else None
        # The tokens so far may both fit the grammar and spell part of the start marker.
        self._rest_of_start = masks.start
        self._may_add_blank = False
        self._is_at_line_start = False
        self.banned = self._find_banned()

    @property
    def is_complete(self) -> bool:
        return bool(self._grammar and self._grammar.is_complete)

    @property
    def num_free_tokens(self) -> int:
        """So many of the next tokens surely have no mask."""
        if self._first_grammar:
            return 0
        if self._budget is None or self._phase in (Phase.GAP, Phase.ANSWER):
            return sys.maxsize
        return max(0, self._budget) + (self._phase is Phase.UNDECIDED)

    def add(self, token: int, cumulative_logprob: float) -> None:
        """Advances by a token that the thought has taken already."""
        before = self._phase
        self._phase = self._thought.phase
        self._may_add_blank = False
        self._is_at_line_start = self._masks.bytes_of(token).endswith(b"\n")
        if before is Phase.UNDECIDED:
            self._add_to_opening(token, cumulative_logprob)
        elif before is Phase.THINKING:
            self._add_to_thought()
        elif self._grammar and self._grammar.allows(token):  # If not, it is the blank one.
            self._grammar.add(token)
        self.banned = self._find_banned()

    def _add_to_opening(self, token: int, cumulative_logprob: float) -> None:
        """The grammar and the start marker each drop out when a token does not fit them."""
        data = self._masks.bytes_of(token)
        rest = self._rest_of_start
        self._rest_of_start = rest[len(data) :] if rest.startswith(data) else b""
        is_thinking = self._phase is Phase.THINKING
        if self._grammar and self._grammar.allows(token) and not is_thinking:
            self._grammar.add(token)
        else:
            self._grammar = None
        if is_thinking and self._first_grammar and cumulative_logprob < MIN_OPENING_LOGPROB:
            self._budget = 0

    def _add_to_thought(self) -> None:
        if self._budget is not None:
            self._budget -= 1
        if self._phase is not Phase.THINKING and self._first_grammar:
            self._grammar = self._first_grammar.copy()
            self._may_add_blank = self._thought.has_gap and not self._thought.pending

    def _find_banned(self) -> bytes | None:
        if self._phase is Phase.THINKING:
            return self._banned_in_thought()
        if not self._first_grammar:
            return None
        allowed = allowed_by(self._grammar) if self._grammar else self._masks.of(())
        if self._phase is Phase.UNDECIDED and self._rest_of_start:
            allowed |= self._masks.spelling(self._rest_of_start)
        if self._may_add_blank:  # Models are used to an empty line before the answer.
            allowed |= self._masks.blank
        return all_but(allowed)

    def _banned_in_thought(self) -> bytes | None:
        masks = self._masks
        begun = self._thought.pending.encode()
        if self._budget is not None and self._budget <= 0:
            return all_but(masks.closing(begun, self._is_at_line_start))
        if not self._first_grammar:
            return None
        # An output that stops has the form that was asked for, so it cannot stop in its thought.
        return (masks.running_past_end(begun, self._thought.has_gap) | self._stops).tobytes()

    @cached_property
    def _stops(self) -> np.ndarray:
        return self._masks.of(self._stop_ids)
