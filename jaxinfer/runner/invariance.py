"""Checks that a token gets the same bits in steps of different shapes, and in every row of one."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.config import MAX_LOGPROBS, SamplingParams
from jaxinfer.runner.runner import Runner
from jaxinfer.scheduler.plan import Chunk, Draw, ScoredToken
from jaxinfer.validation import first_line

# Long enough to span several blocks of keys, on a CPU and in the kernels.
PROBE_TOKENS = 300
_PARAMS = SamplingParams(temperature=0, logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS)


class _Outcome(NamedTuple):
    hidden: bytes
    scores: ScoredToken | None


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
        self._pages = list(range(-(-self._length // shapes.page_size)))

    def find_fault(self) -> str | None:
        step = self._runner.shapes.max_tokens
        for start in range(0, self._length, step):
            expected = self._run([self._chunk(0, start, min(start + step, self._length))])[0]
        if not expected.scores:
            return "it cannot be checked, since the logits are not finite"
        for name, chunks in self._steps():
            if any(outcome != expected for outcome in self._run(chunks)):
                return f"a token's result changes in {name}"
        scored = self._chunk(0, self._length - 1, self._length)
        scored.targets = [expected.scores.token]
        if self._runner.launch_with([scored]).wait().chunks[0].targets != [expected.scores]:
            return "a token's logprobs change when it is scored as part of a prompt"
        if not all(hidden == expected.hidden for hidden in self._as_last_draft()):
            return "a token's result changes when it is checked as a draft"
        return None

    def _as_last_draft(self) -> Iterator[bytes]:
        shapes = self._runner.shapes
        first = self._length - 1 - shapes.draft_tokens
        if not shapes.drafting_sequences or first < 0:
            return
        for rows in sorted({1, shapes.drafting_sequences}):
            chunks = [self._chunk(slot, first, first + 1) for slot in range(rows)]
            self._runner.launch_with(chunks, [self._tokens[first + 1 :]] * rows).wait()
            hidden, width = np.array(self._runner.state.hidden), 1 + shapes.draft_tokens
            yield from (row.tobytes() for row in hidden[width - 1 : rows * width : width])

    def _steps(self) -> Iterator[tuple[str, list[Chunk]]]:
        """The smallest and the largest of each kind: compiling them all would take minutes."""
        shapes, end = self._runner.shapes, self._length
        for rows in sorted({1, shapes.max_sequences}):
            yield f"a decode step of {rows} rows", [self._last(slot) for slot in range(rows)]
        for tokens in sorted({min(shapes.token_buckets[0], shapes.max_tokens), shapes.max_tokens}):
            chunks = [self._last(0)] if tokens > 1 and shapes.max_sequences > 1 else []
            while (left := tokens - sum(len(chunk.tokens) for chunk in chunks)) and (
                len(chunks) < shapes.max_sequences
            ):
                chunks.append(self._chunk(len(chunks), max(end - left, 0), end))
            yield f"a prefill step of {tokens} tokens", chunks

    def _last(self, slot: int) -> Chunk:
        chunk = self._chunk(slot, self._length - 1, self._length)
        chunk.decoding = True
        return chunk

    def _chunk(self, slot: int, start: int, end: int) -> Chunk:
        tables = [self._pages] * len(self._runner.spec.windows)
        draw = Draw(0, 0, 0, frozenset())
        return Chunk(slot, start, self._tokens[start:end], tables, _PARAMS, draw=draw)

    def _run(self, chunks: list[Chunk]) -> list[_Outcome]:
        results = self._runner.launch_with(chunks).wait().chunks
        # Rounding to 16 bits before the head would hide a small change in the hidden state.
        hidden = np.array(self._runner.state.hidden)
        ends = np.cumsum([len(chunk.tokens) for chunk in chunks])
        return [
            _Outcome(hidden[end - 1].tobytes(), result.drawn)
            for end, result in zip(ends, results, strict=True)
        ]
