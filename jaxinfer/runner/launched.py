"""A step that the device may still be running, and how its arrays become results."""

from dataclasses import dataclass
from itertools import count, islice

import jax
import numpy as np

from jaxinfer.model.mixers.attention import attention_layers
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.model_step import StepOutputs
from jaxinfer.runner.sampler import PendingScores
from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.scheduler.batch import (
    NOT_FINITE,
    Batch,
    BatchResult,
    Chunk,
    ChunkResult,
    DraftResult,
    ScoredTokens,
    Tally,
)


@dataclass
class LaunchedStep:
    spec: ModelSpec
    batch: Batch
    drafts: Drafts | None
    outputs: StepOutputs
    sampled: PendingScores | None
    targets: list[PendingScores]

    def __post_init__(self) -> None:
        if self._has_unsampled_tokens:
            jax.copy_to_host_async(self.outputs)

    def wait(self) -> BatchResult:
        sampled = self.sampled.wait() if self.sampled else ScoredTokens()
        if not self._has_unsampled_tokens:
            return BatchResult(sampled, [])
        finite = np.asarray(self.outputs.finite).tolist()
        if self.drafts:
            return _verify_drafts(self.drafts, sampled, finite)
        return BatchResult(sampled, self._chunks(sampled, finite[len(self.batch.decodes) :]))

    @property
    def _has_unsampled_tokens(self) -> bool:
        """If not, the sampler's result alone says whether each row was finite."""
        return bool(self.batch.chunks or self.drafts)

    def _chunks(self, sampled: ScoredTokens, finite_rows: list[bool]) -> list[ChunkResult]:
        parts = [part.wait() for part in self.targets]
        targets = (part.at(row) for part in parts for row in range(len(part.token_ids)))
        sampled_rows = count(len(self.batch.decodes))
        results = []
        for chunk, finite in zip(self.batch.chunks, finite_rows, strict=False):
            row = next(sampled_rows) if chunk.samples else None
            scored = list(islice(targets, len(chunk.targets)))
            finite &= row is None or sampled.token_ids[row] != NOT_FINITE
            finite &= all(target.token != NOT_FINITE for target in scored)
            results.append(ChunkResult(finite, row, scored, self._tally(chunk) if finite else None))
        return results

    def _tally(self, chunk: Chunk) -> Tally | None:
        if not (measures := self.outputs.measures):
            return None
        seen = np.arange(chunk.start, chunk.end) + 1
        dense = sum(
            layer.num_heads * np.minimum(seen, layer.window or chunk.end).sum()
            for layer in attention_layers(self.spec)
        )
        mass = None if measures.mass is None else (np.asarray(measures.mass) * len(seen)).tolist()
        pairs = np.asarray(measures.pairs).sum(dtype=float)
        return Tally(float(pairs), float(dense), mass)


def _verify_drafts(drafts: Drafts, sampled: ScoredTokens, finite_rows: list[bool]) -> BatchResult:
    """A draft is accepted if it is the very token that was sampled in its place."""
    draft_rows = count(len(drafts))
    results = []
    for decode, (proposed, finite) in enumerate(zip(drafts, finite_rows, strict=False)):
        rows = [decode, *islice(draft_rows, len(proposed))]
        tokens = [sampled.token_ids[row] for row in rows]
        if not finite or NOT_FINITE in tokens:
            sampled.token_ids[decode] = NOT_FINITE
        wrong = (number for number, draft in enumerate(proposed) if tokens[number] != draft)
        results.append(DraftResult(len(proposed), rows[1 : 1 + next(wrong, len(proposed))]))
    return BatchResult(sampled, [], results)
