"""A step that the device may still be running, and how its arrays become results."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import jax
import numpy as np

from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.backbone import StepOutputs
from jaxinfer.runner.sampler import PendingScores
from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.scheduler.batch import (
    Batch,
    BatchResult,
    Chunk,
    ChunkResult,
    DraftResult,
    ScoredToken,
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
        sampled = self.sampled.wait() if self.sampled else []
        if not self._has_unsampled_tokens:
            return BatchResult(sampled, [])
        finite = np.asarray(self.outputs.finite).tolist()
        if self.drafts:
            return _verify_drafts(self.drafts, iter(sampled), finite)
        count = len(self.batch.decodes)
        return BatchResult(sampled[:count], self._chunks(iter(sampled[count:]), finite[count:]))

    @property
    def _has_unsampled_tokens(self) -> bool:
        """If not, the sampler's result alone says whether each row was finite."""
        return bool(self.batch.chunks or self.drafts)

    def _chunks(
        self, sampled: Iterator[ScoredToken | None], finite_rows: list[bool]
    ) -> list[ChunkResult]:
        targets = chain.from_iterable(part.wait() for part in self.targets)
        results = []
        for chunk, finite in zip(self.batch.chunks, finite_rows, strict=False):
            token = next(sampled) if chunk.samples else None
            scored = list(filter(None, islice(targets, len(chunk.targets))))
            finite &= bool(token) == chunk.samples and len(scored) == len(chunk.targets)
            tally = self._tally(chunk) if finite else None
            results.append(ChunkResult(finite, token, scored, tally))
        return results

    def _tally(self, chunk: Chunk) -> Tally | None:
        if not (measures := self.outputs.measures):
            return None
        seen = np.arange(chunk.start, chunk.end) + 1
        dense = sum(np.minimum(seen, layer.window or chunk.end).sum() for layer in self.spec.layers)
        mass = None if measures.mass is None else (np.asarray(measures.mass) * len(seen)).tolist()
        pairs = np.asarray(measures.pairs).sum(dtype=float)
        return Tally(float(pairs), float(dense) * self.spec.heads, mass)


def _verify_drafts(
    drafts: Drafts, sampled: Iterator[ScoredToken | None], finite_rows: list[bool]
) -> BatchResult:
    """A draft is accepted if it is the very token that was sampled in its place."""
    decodes: list[ScoredToken | None] = []
    verdicts = []
    for own, finite in zip(drafts, finite_rows, strict=False):
        tokens = list(filter(None, islice(sampled, 1 + len(own))))
        if not finite or len(tokens) <= len(own):
            decodes.append(None)
            verdicts.append(DraftResult(len(own), []))
            continue
        wrong = (n for n, draft in enumerate(own) if tokens[n].token != draft)
        decodes.append(tokens[0])
        verdicts.append(DraftResult(len(own), tokens[1 : 1 + next(wrong, len(own))]))
    return BatchResult(decodes, [], verdicts)
