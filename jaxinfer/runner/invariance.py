"""Checks that a token gets the same bits in steps of different shapes, and in every row of one."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.config import MAX_LOGPROBS, SamplingParams
from jaxinfer.runner.runner import Runner
from jaxinfer.scheduler.batch import (
    NOT_FINITE,
    Batch,
    Chunk,
    Decodes,
    NewPages,
    NewSequence,
    ScoredToken,
)
from jaxinfer.validation import first_line

# Long enough to span several blocks of keys, on a CPU and in the kernels.
PROBE_TOKENS = 300
_PARAMS = SamplingParams(temperature=0, logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS)


class _Outcome(NamedTuple):
    hidden: bytes
    scores: ScoredToken


def require_invariance(runner: Runner, pool_pages: int) -> None:
    """Uses the first pages of the pool, so it must run before any request."""
    try:
        fault = _Probe(runner, pool_pages).find_fault()
    except jax.errors.JaxRuntimeError as error:
        if "compile option" not in str(error).lower():
            raise
        fault = first_line(error)
    if fault:
        device = runner.mesh.devices.flat[0].device_kind
        raise ValueError(
            f"deterministic=True does not hold for this model in {runner.spec.dtype} on {device} "
            f"with JAX {jax.__version__}: {fault}; try the newest JAX, another dtype or fewer "
            "devices, or turn it off"
        )


class _Probe:
    """Computes the end of one random sequence over and over, on the same pages."""

    def __init__(self, runner: Runner, pool_pages: int) -> None:
        self._runner, shapes = runner, runner.shapes
        self._length = min(PROBE_TOKENS, shapes.max_length, pool_pages * shapes.page_size)
        rng = np.random.default_rng(0)
        self._tokens = rng.integers(runner.spec.vocab_size, size=self._length).tolist()

    def find_fault(self) -> str | None:
        self._fill_slots()
        step = self._runner.shapes.max_tokens
        for start in range(0, self._length, step):
            chunk = self._chunk(0, start, min(start + step, self._length))
            (expected,) = self._run(Batch(chunks=[chunk]))
        if expected.scores.token == NOT_FINITE:
            return "it cannot be checked, since the logits are not finite"
        for name, batch in self._steps():
            if any(outcome != expected for outcome in self._run(batch)):
                return f"a token's result changes in {name}"
        scored = self._chunk(0, self._length - 1, self._length)
        scored.targets = [expected.scores.token]
        (result,) = self._runner.launch_with(Batch(chunks=[scored])).wait().chunks
        if result.targets != [expected.scores]:
            return "a token's logprobs change when it is scored as part of a prompt"
        if not all(hidden == expected.hidden for hidden in self._as_last_draft()):
            return "a token's result changes when it is checked as a draft"
        return None

    def _fill_slots(self) -> None:
        """Rows then write to the same places, which is harmless only as their values are equal."""
        shapes = self._runner.shapes
        slots, pools = range(shapes.max_sequences), range(len(self._runner.spec.windows))
        pages = list(range(-(-self._length // shapes.page_size)))
        changes = Batch(
            new_sequences=[NewSequence(slot, _PARAMS) for slot in slots],
            new_pages=[NewPages(slot, pool, 0, pages) for slot in slots for pool in pools],
        )
        self._runner.update_slots(changes)

    def _as_last_draft(self) -> Iterator[bytes]:
        shapes = self._runner.shapes
        first = self._length - 1 - shapes.draft_tokens
        if not shapes.drafting_sequences or first < 0:
            return
        for rows in sorted({1, shapes.drafting_sequences}):
            drafts = [self._tokens[first + 1 :]] * rows
            self._runner.launch_with(Batch(self._decodes(rows, first)), drafts).wait()
            hidden, width = np.array(self._runner.state.hidden), 1 + shapes.draft_tokens
            yield from (row.tobytes() for row in hidden[width - 1 : rows * width : width])

    def _steps(self) -> Iterator[tuple[str, Batch]]:
        """The smallest and the largest of each kind: compiling them all would take minutes."""
        shapes, end = self._runner.shapes, self._length
        for rows in sorted({1, shapes.max_sequences}):
            yield f"a decode step of {rows} rows", Batch(self._decodes(rows, end - 1))
        for tokens in sorted({min(shapes.token_buckets[0], shapes.max_tokens), shapes.max_tokens}):
            num_decodes = 1 if tokens > 1 and shapes.max_sequences > 1 else 0
            batch = Batch(self._decodes(num_decodes, end - 1))
            for slot in range(num_decodes, shapes.max_sequences):
                if left := tokens - batch.num_tokens:
                    batch.chunks.append(self._chunk(slot, max(end - left, 0), end))
            yield f"a prefill step of {tokens} tokens", batch

    def _decodes(self, rows: int, position: int) -> Decodes:
        return Decodes(list(range(rows)), [position] * rows, [self._tokens[position]] * rows)

    def _chunk(self, slot: int, start: int, end: int) -> Chunk:
        return Chunk(slot, start, self._tokens[start:end], samples=True)

    def _run(self, batch: Batch) -> list[_Outcome]:
        sampled = self._runner.launch_with(batch).wait().sampled
        # Rounding to 16 bits before the head would hide a small change in the hidden state.
        hidden = np.array(self._runner.state.hidden)
        ends = accumulate([1] * len(batch.decodes) + [len(chunk.tokens) for chunk in batch.chunks])
        return [
            _Outcome(hidden[end - 1].tobytes(), sampled.at(row)) for row, end in enumerate(ends)
        ]
