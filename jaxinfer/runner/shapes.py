"""The few shapes that steps are compiled for."""

import bisect
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxinfer.config import EngineConfig
from jaxinfer.sparse_config import SEGMENT_MULTIPLE

SMALLEST_PREFILL = 16
# Prompt logprobs hold this many rows of logits at once.
SCORED_ROWS = 128
# A GPU's products round by their shape, so there a deterministic engine has only this one. By an
# H100's data sheet, reading the weights takes longer than this many rows. Not measured.
INVARIANT_GPU_ROWS = 256


@dataclass(frozen=True)
class StepShapes:
    max_sequences: int
    max_tokens: int
    page_size: int
    max_length: int
    only_size: int | None = None  # if set, every step is a prefill step, padded to this
    segment: int | None = None  # the most tokens in a sparse step
    least_rows: int = 1  # of a decode step
    draft_tokens: int = 0  # that a step checks for each sequence
    drafting_sequences: int = 0  # the most in such a step
    draft_page_bytes: int = 0  # that a draft model adds to each page of the widest pool

    @classmethod
    def from_config(cls, config: EngineConfig, max_length: int, on_cpu: bool) -> "StepShapes":
        sequences, tokens, page_size = (64, 512, 16) if on_cpu else (256, 8192, 64)
        sequences = config.max_num_seqs or sequences
        segment = config.sparse_attention.segment if config.sparse_attention else 0
        tokens = config.max_num_batched_tokens or max(tokens, sequences, segment)
        segment = min(segment, max_length + -max_length % SEGMENT_MULTIPLE)
        only_size = INVARIANT_GPU_ROWS if config.deterministic and not on_cpu else None
        tokens = min(tokens, only_size or tokens)
        # A step takes at least one token from each of its sequences.
        sequences = min(sequences, tokens)
        tokens = min(tokens, sequences * max_length)
        page_size = config.block_size or page_size
        # On a GPU a second row costs nothing, and XLA's norm of a lone row takes two launches.
        least_rows = 1 if on_cpu else min(2, sequences)
        return cls(sequences, tokens, page_size, max_length, only_size, segment or None, least_rows)

    def with_drafts(self, tokens: int, sequences: int, page_bytes: int) -> "StepShapes":
        sequences = min(sequences, self.max_sequences)
        if self.only_size:
            sequences = min(sequences, self.only_size // (1 + tokens))
        return dataclasses.replace(
            self, draft_tokens=tokens, drafting_sequences=sequences, draft_page_bytes=page_bytes
        )

    def plain(self) -> "StepShapes":
        """For a draft model."""
        return dataclasses.replace(self, segment=None, draft_tokens=0, drafting_sequences=0)

    @property
    def max_pages(self) -> int:
        """The width of every page table: it is never cut to fit a shape."""
        return -(-self.max_length // self.page_size)

    @property
    def scored_rows(self) -> int:
        return self.only_size or min(SCORED_ROWS, self.max_tokens)

    @cached_property
    def row_buckets(self) -> list[int]:
        """For decode steps. Large ones are closer, as padding them costs more."""
        if self.only_size:
            return [self.only_size]
        powers = _powers_of_two(self.least_rows, self.max_sequences)
        halfway = [size * 3 // 2 for size in powers if size >= 16]
        return sorted({min(size, self.max_sequences) for size in powers + halfway})

    @cached_property
    def drafting_buckets(self) -> list[int]:
        """Sequences in a step that checks drafts."""
        most = self.rows_for(self.drafting_sequences) if self.drafting_sequences else 0
        return [size for size in self.row_buckets if size <= most]

    @cached_property
    def sampling_buckets(self) -> list[int]:
        if self.only_size:
            return [self.only_size]
        checked = [size * (1 + self.draft_tokens) for size in self.drafting_buckets]
        return sorted({*self.row_buckets, *checked})

    @cached_property
    def token_buckets(self) -> list[int]:
        if self.only_size:
            return [self.only_size]
        return _powers_of_two(SMALLEST_PREFILL, self.max_tokens)

    @cached_property
    def segment_buckets(self) -> list[int]:
        """Only a prompt's last segment is short, so a few sizes do."""
        if not self.segment:
            return []
        return _powers_of_two(max(SEGMENT_MULTIPLE, self.segment // 8), self.segment)

    @property
    def largest_step(self) -> int:
        return max(self.token_buckets[-1], self.segment or 0, self.sampling_buckets[-1])

    def segment_for(self, count: int) -> int:
        return self.segment_buckets[bisect.bisect_left(self.segment_buckets, count)]

    def rows_for(self, count: int) -> int:
        return self.row_buckets[bisect.bisect_left(self.row_buckets, count)]

    def sampled_rows_for(self, count: int) -> int:
        return self.sampling_buckets[bisect.bisect_left(self.sampling_buckets, count)]

    def tokens_for(self, count: int) -> int:
        return self.token_buckets[bisect.bisect_left(self.token_buckets, count)]


def padded(values: Sequence[int] | np.ndarray, size: int, filler: int = 0) -> Any:
    """Fills a bucket. Always a fresh array, since JAX may not copy what it is given."""
    array: np.ndarray = np.full(size, filler, np.int32)
    array[: len(values)] = values
    return array


def _powers_of_two(first: int, last: int) -> list[int]:
    """Those from `first` that are below `last`, and then `last`."""
    return [1 << n for n in range(last.bit_length()) if first <= 1 << n < last] + [last]
