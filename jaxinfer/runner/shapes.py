"""The few shapes that steps are compiled for."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxinfer.config import EngineConfig
from jaxinfer.config.sparse import SEGMENT_MULTIPLE
from jaxinfer.model.spec import ModelSpec
from jaxinfer.scheduler.cut_plan import CutPlan
from jaxinfer.scheduler.step_size import StepSize
from jaxinfer.sparse.contexts import context_buckets
from jaxinfer.utils.rounding import cdiv, round_up

SMALLEST_PREFILL = 16
# Above this size there is also a prefill bucket halfway between the powers of two.
FINER_PREFILL_FROM = 256
# Prompt tokens that take as long as one more step, which reads every weight again. The GPU's
# figure follows from an H100's data sheet. The CPU's is high, since a cut compiles a second bucket.
CPU_STEP_COST = 64
GPU_STEP_COST = 256
# A GPU's head reads its weights for longer than it multiplies these, so a few sizes do.
GPU_SAMPLING_ROWS = (8, 32)
GPU_SAMPLING_STRIDE = 64
# Prompt logprobs hold this many rows of logits at once.
SCORED_ROWS = 128
# Every shape of a deterministic engine must agree with a reference step of this size. On a GPU,
# steps may also be larger than it.
INVARIANT_GPU_ROWS = 256
INVARIANT_CPU_TOKENS = 512
INVARIANT_CPU_ROWS = 64
# XLA orders the sampler's sums by their shape, so on a GPU a deterministic one has only this size.
INVARIANT_GPU_SAMPLING_ROWS = 64
# A GPU's tensor cores take rows in eights, so a smaller step would only add launches that pad it.
SMALLEST_GPU_DECODE = 8


@dataclass(frozen=True)
class StepShapes:
    """An engine's limits, and the buckets that its batches are padded to."""

    max_sequences: int
    max_tokens: int
    page_size: int
    max_length: int
    on_cpu: bool = True
    only_size: int | None = None  # If it is set, every step is a prefill step of this size.
    segment: int | None = None  # The most tokens in a sparse step.
    draft_tokens: int = 0  # A step checks so many for each sequence.
    drafting_sequences: int = 0  # The most sequences in such a step.
    draft_page_bytes: int = 0  # A draft model adds these to each page of the widest pool.
    has_states: bool = False  # Whether the model has recurrent layers.
    cut_plan: CutPlan | None = None
    # A deterministic engine's reference step.
    reference_tokens: int = 0
    reference_rows: int = 0

    @classmethod
    def from_config(cls, config: EngineConfig, max_length: int, on_cpu: bool) -> "StepShapes":
        sequences, tokens, page_size = (64, 512, 16) if on_cpu else (256, 8192, 64)
        sequences = config.max_num_seqs or sequences
        segment = config.sparse_attention.segment if config.sparse_attention else 0
        tokens = config.max_num_batched_tokens or max(tokens, sequences, segment)
        segment = min(segment, round_up(max_length, SEGMENT_MULTIPLE))
        # A step takes at least one token from each of its sequences.
        sequences = min(sequences, tokens)
        tokens = min(tokens, sequences * max_length)
        page_size = config.block_size or page_size
        shapes = cls(sequences, tokens, page_size, max_length, on_cpu, segment=segment or None)
        if not config.deterministic:
            return shapes
        if on_cpu:
            return shapes._within(INVARIANT_CPU_TOKENS, INVARIANT_CPU_ROWS)
        capped = shapes._within(INVARIANT_GPU_ROWS, INVARIANT_GPU_ROWS)
        return dataclasses.replace(capped, max_tokens=tokens)

    def for_model(self, spec: ModelSpec) -> "StepShapes":
        """Adds what the model's caches decide."""
        has_states = bool(spec.recurrent_caches)
        return dataclasses.replace(self, has_states=has_states, cut_plan=spec.cut_plan)

    def within_reference(self) -> "StepShapes":
        return self._within(self.reference_tokens, self.reference_rows)

    def with_only_size(self, size: int) -> "StepShapes":
        return dataclasses.replace(self, only_size=size)._within(size, size)

    def _within(self, tokens: int, rows: int) -> "StepShapes":
        return dataclasses.replace(
            self,
            max_sequences=min(self.max_sequences, rows),
            max_tokens=min(self.max_tokens, tokens),
            drafting_sequences=min(self.drafting_sequences, rows // (1 + self.draft_tokens)),
            reference_tokens=tokens,
            reference_rows=rows,
        )

    def with_drafts(self, tokens: int, sequences: int, page_bytes: int) -> "StepShapes":
        sequences = min(sequences, self.max_sequences)
        if self.reference_rows:
            # A sequence's drafts must all be judged by one launch of the sampler.
            sequences = min(sequences, self.reference_sampled_rows // (1 + tokens))
        return dataclasses.replace(
            self, draft_tokens=tokens, drafting_sequences=sequences, draft_page_bytes=page_bytes
        )

    def plain(self) -> "StepShapes":
        """The shapes of a draft model, which has no segments, drafts or states."""
        return dataclasses.replace(
            self, segment=None, draft_tokens=0, drafting_sequences=0, has_states=False
        )

    @property
    def max_pages(self) -> int:
        """The width of every page table: it is never cut to fit a shape."""
        return cdiv(self.max_length, self.page_size)

    @property
    def scored_rows(self) -> int:
        return self.reference_rows or min(SCORED_ROWS, self.max_tokens)

    @property
    def reference_sampled_rows(self) -> int:
        most = self.reference_rows if self.on_cpu else INVARIANT_GPU_SAMPLING_ROWS
        return min(self.reference_rows, most)

    @cached_property
    def row_buckets(self) -> list[int]:
        """The rows of decode steps. Large ones are closer, as padding them costs more."""
        if self.only_size:
            return [self.only_size]
        smallest = 1 if self.on_cpu else SMALLEST_GPU_DECODE
        return _with_halfway(_powers_of_two(smallest, self.max_sequences), 16)

    @cached_property
    def drafting_buckets(self) -> list[int]:
        """The rows of decode steps that check drafts."""
        most = self.rows_for(self.drafting_sequences) if self.drafting_sequences else 0
        return [size for size in self.row_buckets if size <= most]

    @cached_property
    def sampling_buckets(self) -> list[int]:
        if self.only_size:
            return [self.only_size]
        if self.reference_rows and not self.on_cpu:
            return [self.reference_sampled_rows]
        checked = [size * (1 + self.draft_tokens) for size in self.drafting_buckets]
        sizes = sorted({*self.row_buckets, *checked})
        if self.reference_rows:
            return sorted({min(size, self.reference_rows) for size in sizes})
        if self.on_cpu:
            return sizes
        coarse = [*GPU_SAMPLING_ROWS, *range(GPU_SAMPLING_STRIDE, sizes[-1], GPU_SAMPLING_STRIDE)]
        return sorted({min(size, sizes[-1]) for size in [*coarse, sizes[-1]]})

    @cached_property
    def token_buckets(self) -> list[int]:
        if self.only_size:
            return [self.only_size]
        return _with_halfway(_powers_of_two(SMALLEST_PREFILL, self.max_tokens), FINER_PREFILL_FROM)

    @property
    def step_size(self) -> StepSize:
        buckets = [min(size, self.max_tokens) for size in self.token_buckets]
        return StepSize(buckets, CPU_STEP_COST if self.on_cpu else GPU_STEP_COST)

    @cached_property
    def segment_buckets(self) -> list[int]:
        """Only a prompt's last segment is short, so a few sizes do."""
        if not self.segment:
            return []
        return _powers_of_two(max(SEGMENT_MULTIPLE, self.segment // 8), self.segment)

    @cached_property
    def context_buckets(self) -> list[int]:
        """The lengths of context that sparse steps are compiled for."""
        return context_buckets(self.max_length, self.on_cpu)

    @property
    def largest_step(self) -> int:
        dense = max(self.token_buckets[-1], self.sampling_buckets[-1], self.reference_tokens)
        return max(dense, self.segment or 0)

    def segment_for(self, count: int) -> int:
        return self.segment_buckets[bisect.bisect_left(self.segment_buckets, count)]

    def context_pages_for(self, end: int) -> int:
        tokens = self.context_buckets[bisect.bisect_left(self.context_buckets, end)]
        return math.ceil(tokens / self.page_size)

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


def _with_halfway(sizes: list[int], first: int) -> list[int]:
    """Adds one and a half times each size from `first` on, below the last."""
    halfway = [size * 3 // 2 for size in sizes if size >= first]
    return sorted({min(size, sizes[-1]) for size in sizes + halfway})
