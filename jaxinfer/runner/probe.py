"""Batches that compute parts of one random sequence again, to see whether any bit changes."""

from collections.abc import Iterator
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.step_inputs import Bucket, Drafts
from jaxinfer.scheduler.batch import Batch, Chunk, Decodes, RowStates
from pallas_kernels import NO_STATE

# This spans several blocks of keys, on a CPU and in the kernels.
PROBE_TOKENS = 300
# Attention's output is rounded to 16 bits, which hides all but one in 65,536 changes of a float32's
# last bit. So a shape is tried on about this many of those outputs, in at most so many steps.
ATTENTION_OUTPUTS = 1 << 20
MAX_STEPS = 16
# A model may overflow on some tokens, such as untrained ones. Each new attempt uses fewer kinds.
DISTINCT_TOKENS = (PROBE_TOKENS, 32, 8, 4, 2, 2)
# A hybrid model can resume only where the probe has kept a state. One more state takes a result.
STATE_POSITIONS = (1, 62, 127, 200, 283)
PROBE_STATES = len(STATE_POSITIONS) + 1


class ProbeStep(NamedTuple):
    batch: Batch
    drafts: Drafts | None
    positions: list[int]  # Where the step's tokens are in the sequence.


def probe_length(max_length: int) -> int:
    return min(PROBE_TOKENS, max_length)


class Probe:
    """Every row has slot 0. Rows may write to the same places, since their values should agree."""

    def __init__(
        self, spec: ModelSpec, max_length: int, first_state: int = 0, attempt: int = 0
    ) -> None:
        self.length = probe_length(max_length)
        rng = np.random.default_rng(attempt)
        kinds = rng.integers(spec.vocab_size, size=DISTINCT_TOKENS[attempt])
        self._tokens = rng.choice(kinds, self.length).tolist()
        outputs_per_token = sum(cache.num_heads * cache.head_size for cache in spec.paged_caches)
        self._tokens_to_compare = ATTENTION_OUTPUTS / outputs_per_token
        self._has_states = bool(spec.recurrent_caches)
        kept = [position for position in STATE_POSITIONS if position < self.length]
        self._states = dict(zip(kept if self._has_states else (), count(first_state)))
        self._scratch = first_state + len(STATE_POSITIONS)

    def from_the_start(self, bucket: Bucket) -> Iterator[ProbeStep]:
        """The steps that compute the whole sequence."""
        cuts = sorted({*range(0, self.length, bucket.tokens), *self._states, self.length})
        for start, end in pairwise(cuts):
            yield self._continuing(range(start, end), self._states.get(start, self._scratch))

    def at_random(self, bucket: Bucket) -> Iterator[ProbeStep]:
        """Steps that fill the bucket with tokens from anywhere in the sequence."""
        rng = np.random.default_rng(0)
        make_step = self._decode_step if bucket.kind == "decode" else self._mixed_step
        num_compared = 0
        for _ in range(MAX_STEPS):
            step = make_step(bucket, rng)
            yield step
            num_compared += len(step.positions)
            if num_compared >= self._tokens_to_compare:
                return

    def after(self, step: ProbeStep) -> ProbeStep | None:
        """A step that goes on from the state that this one's first row wrote, to test that too."""
        if not self._has_states:
            return None
        batch = step.batch
        start = (
            batch.decodes.positions[0] + len(batch.states[0].destinations)
            if batch.decodes
            else batch.chunks[0].end
        )
        if start == self.length:
            return None
        return self._continuing(range(start, start + 1), self._scratch, keeps_state=False)

    def _continuing(self, tokens: range, source: int, keeps_state: bool = True) -> ProbeStep:
        step = self._step([], [tokens])
        if self._has_states:
            destinations = (self._states.get(tokens.stop, self._scratch),) if keeps_state else ()
            step.batch.states = [RowStates(source if tokens.start else None, destinations)]
        return step

    def _resumable(self, position: int, first: int = 0) -> int:
        """The last position up to this one where a row can start. No decode is at position 0."""
        if not self._has_states:
            return position
        return max([first, *(start for start in self._states if start <= position)])

    def _decode_step(self, bucket: Bucket, rng: np.random.Generator) -> ProbeStep:
        size = bucket.tokens // bucket.rows
        starts = rng.integers(self.length - size + 1, size=bucket.rows).tolist()
        if bucket.rows > 1:
            starts[-1] = self.length - size  # This row spans every block of keys.
        starts = [self._resumable(start, first=1) for start in starts]
        drafts = [self._tokens[start + 1 : start + size] for start in starts]
        positions = [start + ahead for start in starts for ahead in range(size)]
        batch = self._step(starts, []).batch
        if self._has_states:  # The state after any draft may be the one that is kept.
            skipped = (NO_STATE,) * int(rng.integers(size))
            batch.states[0] = batch.states[0]._replace(destinations=(*skipped, self._scratch))
        return ProbeStep(batch, drafts if size > 1 else None, positions)

    def _mixed_step(self, bucket: Bucket, rng: np.random.Generator) -> ProbeStep:
        # A step of one row must be tried with a decode and with a chunk.
        num_decodes = bucket.rows // 2 or int(rng.integers(2))
        room = bucket.tokens - num_decodes
        chunks = []
        for rows_left in range(bucket.rows - num_decodes, 0, -1):
            if size := min(self.length, room if rows_left == 1 else int(rng.integers(room + 1))):
                start = self._resumable(int(rng.integers(self.length - size + 1)))
                chunks.append(range(start, start + size))
                room -= size
        decodes = rng.integers(self.length, size=num_decodes).tolist()
        return self._step([self._resumable(start, first=1) for start in decodes], chunks)

    def _step(self, decodes: list[int], chunks: list[range]) -> ProbeStep:
        tokens = self._tokens
        batch = Batch(
            Decodes([0] * len(decodes), decodes, [tokens[position] for position in decodes]),
            [Chunk(0, chunk.start, tokens[chunk.start : chunk.stop]) for chunk in chunks],
        )
        if self._has_states:
            starts = decodes + [chunk.start for chunk in chunks]
            batch.states = [
                RowStates(self._states.get(start), (self._scratch,) if row == 0 else ())
                for row, start in enumerate(starts)
            ]
        return ProbeStep(
            batch, None, decodes + [position for chunk in chunks for position in chunk]
        )
