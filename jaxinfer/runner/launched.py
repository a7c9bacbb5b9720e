"""A step that the device may still be running, and how its arrays become results."""

from dataclasses import dataclass
from itertools import count, islice

import jax
import numpy as np

from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.extras.hidden_states import PendingStates
from jaxinfer.runner.model_step import StepOutputs
from jaxinfer.runner.pending_scores import PendingScores, wait_for_all
from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.scheduler.batch import (
    NOT_FINITE,
    REJECTED,
    Batch,
    BatchResult,
    Chunk,
    ChunkResult,
    DraftResult,
    ScoredTokens,
    SparseStats,
)


@dataclass
class LaunchedStep:
    spec: ModelSpec
    batch: Batch
    drafts: Drafts | None
    outputs: StepOutputs
    sampled: list[PendingScores]
    targets: list[PendingScores]
    states: PendingStates | None = None

    def __post_init__(self) -> None:
        if self._has_unsampled_tokens:
            jax.copy_to_host_async(self.outputs)

    def wait(self) -> BatchResult:
        sampled = wait_for_all(self.sampled)
        states = self.states.wait() if self.states else {}
        for part in self.sampled if states else ():
            for row, index in zip(part.places, part.hidden_indices.tolist(), strict=True):
                if index in states:
                    sampled.states[row] = states[index].copy()
        if not self._has_unsampled_tokens:
            return BatchResult(sampled, [])
        finite = np.asarray(self.outputs.finite).tolist()
        if self.drafts:
            return BatchResult(sampled, [], _draft_results(self.drafts, sampled, finite))
        results = self._chunk_results(sampled, finite[len(self.batch.decodes) :])
        first = len(self.batch.decodes)
        for chunk, result in zip(self.batch.chunks, results, strict=True):
            tokens = range(first, first + len(chunk.token_ids))
            if chunk.returns_states:
                result.states = np.stack([states[index] for index in tokens])
            first = tokens.stop
        return BatchResult(sampled, results)

    @property
    def _has_unsampled_tokens(self) -> bool:
        """If not, the sampler's result alone says whether each row was finite."""
        return bool(self.batch.chunks or self.drafts)

    def _chunk_results(self, sampled: ScoredTokens, finite_rows: list[bool]) -> list[ChunkResult]:
        """The rows come in the order of `SamplingRows`."""
        chunks = self.batch.chunks
        scored = wait_for_all(self.targets)
        targets = map(scored.at, range(len(scored.token_ids)))
        chunk_rows = count(len(self.batch.decodes))
        fork_rows = count(len(self.batch.decodes) + sum(chunk.samples for chunk in chunks))
        results = []
        for chunk, finite in zip(chunks, finite_rows, strict=False):
            rows = [next(chunk_rows), *islice(fork_rows, chunk.num_forks)] if chunk.samples else []
            chunk_targets = list(islice(targets, len(chunk.targets)))
            finite &= all(sampled.token_ids[row] != NOT_FINITE for row in rows)
            finite &= all(target.token != NOT_FINITE for target in chunk_targets)
            stats = self._sparse_stats(chunk) if finite else None
            results.append(ChunkResult(finite, rows, chunk_targets, stats))
        return results

    def _sparse_stats(self, chunk: Chunk) -> SparseStats | None:
        if not (measures := self.outputs.measures):
            return None
        num_keys = np.arange(chunk.start, chunk.end) + 1  # For each query, without a window.
        dense_pairs = sum(
            cache.num_heads * np.minimum(num_keys, cache.window or chunk.end).sum()
            for cache in self.spec.paged_caches
        )
        mass = None
        if measures.mass is not None:
            mass = (np.asarray(measures.mass) * len(num_keys)).tolist()
        pairs = np.asarray(measures.pairs).sum(dtype=float)
        return SparseStats(float(pairs), float(dense_pairs), mass)


def _draft_results(
    drafts: Drafts, sampled: ScoredTokens, finite_rows: list[bool]
) -> list[DraftResult]:
    """Reads off what the sampler accepted. A decode fails if any of its rows was not finite."""
    draft_rows = count(len(drafts))
    token_ids = sampled.token_ids
    results = []
    for decode, (proposed, finite) in enumerate(zip(drafts, finite_rows, strict=False)):
        accepted = [row for row in islice(draft_rows, len(proposed)) if token_ids[row] != REJECTED]
        if not finite or any(token_ids[row] == NOT_FINITE for row in accepted):
            token_ids[decode] = NOT_FINITE
        results.append(DraftResult(len(proposed), accepted))
    return results
