"""A step that the device may still be running, and how its arrays become results."""

from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner import backbone
from jaxinfer.runner.sampler import PendingScores
from jaxinfer.scheduler.plan import Chunk, ChunkResult, Results, Tally


@dataclass
class LaunchedStep:
    spec: ModelSpec
    repeats: int
    chunks: list[Chunk]
    outputs: backbone.StepOutputs
    drawn: PendingScores | None
    targets: list[PendingScores]
    drafts: list[list[int]] | None  # for each chunk

    def wait(self) -> Results:
        drawn = iter(self.drawn.wait() if self.drawn else ())
        targets = chain.from_iterable(part.wait() for part in self.targets)
        finite_rows = iter(np.asarray(self.outputs.finite).tolist())
        repeated = zip(islice(drawn, self.repeats), finite_rows, strict=False)
        results = Results([scored if finite else None for scored, finite in repeated], [])
        for number, (chunk, finite) in enumerate(zip(self.chunks, finite_rows, strict=False)):
            drafts = self.drafts[number] if self.drafts else []
            tokens = list(islice(drawn, 1 + len(drafts) if chunk.draw else 0))
            scored = list(filter(None, islice(targets, len(chunk.targets))))
            finite &= all(tokens) and len(scored) == len(chunk.targets)
            result = ChunkResult(finite, tokens[0] if tokens else None, scored)
            result.tally = self._tally(chunk) if finite else None
            result.drafted = len(drafts) if self.drafts else None
            for draft, token, following in zip(drafts, tokens, tokens[1:], strict=False):
                if not token or not following or token.token != draft:
                    break
                result.bonus.append(following)
            results.chunks.append(result)
        return results

    def _tally(self, chunk: Chunk) -> Tally | None:
        if not (measures := self.outputs.measures):
            return None
        seen = np.arange(chunk.start, chunk.end) + 1
        dense = sum(np.minimum(seen, layer.window or chunk.end).sum() for layer in self.spec.layers)
        mass = None if measures.mass is None else (np.asarray(measures.mass) * len(seen)).tolist()
        pairs = np.asarray(measures.pairs).sum(dtype=float)
        return Tally(float(pairs), float(dense) * self.spec.heads, mass)
