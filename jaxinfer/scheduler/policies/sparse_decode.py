"""Sparse decode: a token past the context selects its own pages, so it is a row of its own."""

from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.sequence import Sequence


class OneTokenAtATime(Policy):
    def limit_chunk(self, sequence: Sequence, wanted: int) -> int:
        """Outputs that are computed again after a preemption thus get the keys that they had."""
        if not sequence.decodes_sparsely:
            return wanted
        return min(wanted, max(1, sequence.context_length - sequence.num_computed_tokens))
