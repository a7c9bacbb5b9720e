"""Scoring several continuations of one context, such as the choices of a question.

Requests that start together each compute the whole prompt, since a page enters the prefix cache
only once it is computed. So the first of them runs alone, and the others then find its pages.
"""

from collections.abc import Callable, Hashable

from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.prefix_cache import reusable_tokens
from jaxinfer.scheduler.sequence import Sequence


class SharedContexts(Policy):
    def __init__(self, page_size: int, run_next: Callable[[Sequence], None]) -> None:
        self._page_size = page_size
        self._run_next = run_next
        self._context_of: dict[Sequence, Hashable] = {}  # For the first sequence of each context.
        self._followers: dict[Hashable, list[Sequence]] = {}

    def holds_back(self, sequence: Sequence) -> bool:
        # Nobody should have to wait for another's long output, so it must end with one token.
        only_scores = sequence.max_length == sequence.prompt_length + 1
        if not (only_scores and sequence.needs_prompt_logprobs):
            return False
        length = reusable_tokens(sequence) // self._page_size * self._page_size
        if not length:
            return False
        # A collision of hashes would only make a sequence wait in vain.
        context = sequence.caller, sequence.cache_salt, hash(tuple(sequence.token_ids[:length]))
        if context in self._followers:
            self._followers[context].append(sequence)
            return True
        self._context_of[sequence] = context
        self._followers[context] = []
        return False

    def on_finish(self, sequence: Sequence) -> None:
        """The followers go to the front of the queue, before the pages can be evicted."""
        if sequence in self._context_of:
            for follower in reversed(self._followers.pop(self._context_of.pop(sequence))):
                self._run_next(follower)
