"""Runs the sampling stages that a step's requests need.

Each stage is its own small program, so options add stages and never multiply compilations.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxinfer.config import SamplingParams, adjusts_logits
from jaxinfer.model import decoder
from jaxinfer.model.sharding import sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.programs import Compiler, zeros
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.sampling import draw, filters, logprobs, penalties
from jaxinfer.scheduler.plan import Draw, History, ScoredToken

# Settings are Python floats, and must stay finite and above zero as float32.
_FLOAT_RANGE = (1e-30, 1e30)


class Row(NamedTuple):
    """One position to sample at. A sequence may have several in a step."""

    hidden_index: int
    slot: int
    params: SamplingParams
    draw: Draw
    drafts: Sequence[int] = ()  # before it; the rows that check them come just before it too


class PendingScores(NamedTuple):
    rows: int
    scores: logprobs.Scores
    top: tuple[Array, Array] | None

    def wait(self) -> list[ScoredToken | None]:
        """None for a row whose logits were not all finite."""
        tokens, values, ranks, finite, _ = (
            np.asarray(x)[: self.rows].tolist() for x in self.scores
        )
        tops: list[list[tuple[int, float]]] = [[]] * self.rows
        if self.top:
            ids, top_values = (np.asarray(x)[: self.rows].tolist() for x in self.top)
            tops = [list(zip(*row, strict=True)) for row in zip(ids, top_values, strict=True)]
        scored = map(ScoredToken, tokens, values, ranks, tops)
        return [token if ok else None for token, ok in zip(scored, finite, strict=True)]


class Sampler:
    def __init__(
        self, compiler: Compiler, spec: ModelSpec, shapes: StepShapes, real_ids: Iterable[int]
    ) -> None:
        self._shapes, self._vocab, self._replicated = (
            shapes,
            spec.vocab_size,
            sharding(compiler.mesh),
        )
        real = np.isin(np.arange(self._vocab), np.fromiter(real_ids, np.int64))
        self._real = jax.make_array_from_callback(real.shape, self._replicated, lambda _: real)
        self.reset()

        def head(weight: Array, hidden: Array, indices: Array) -> Array:
            return decoder.logits(spec, weight, hidden[indices])

        self._head = compiler.program(head)
        self._reset_slot = compiler.program(penalties.reset_slot, donate=(0,))
        self._penalise = compiler.program(penalties.penalise)
        self._ban = compiler.program(penalties.ban)
        self._greedy = compiler.program(draw.greedy)
        self._temper = compiler.program(filters.temper)
        self._top_k = compiler.program(filters.keep_top_k)
        self._top_p = compiler.program(filters.keep_top_p)
        self._draw = compiler.program(draw.draw)
        self._record = compiler.program(_record, donate=(0, 1))
        self._score = compiler.program(logprobs.score)
        self._likeliest = compiler.program(logprobs.likeliest)

    def reset(self) -> None:
        def per_slot(dtype: str, *shape: int) -> Array:
            shape = (self._shapes.max_sequences, *shape)
            return zeros(jax.ShapeDtypeStruct(shape, dtype, sharding=self._replicated))

        self.last_tokens = per_slot("int32")
        self._history = penalties.TokenHistory(
            per_slot("int32", self._vocab), per_slot("float32", self._vocab)
        )

    def load_history(self, slot: int, history: History, params: SamplingParams) -> None:
        counts = 2 * np.bincount(np.array(history.output, int), minlength=self._vocab)
        counts[history.prompt] |= 1
        biases = np.zeros(self._vocab, np.float32)
        for token, bias in (params.logit_bias or {}).items():
            biases[token] = min(max(bias, -penalties.LARGEST), penalties.LARGEST)
        arguments = np.int32(slot), counts.astype(np.int32), biases
        self._history = self._reset_slot(None, self._history, *arguments)

    def sample(self, head: Array, hidden: Array, rows: Sequence[Row]) -> PendingScores:
        size = self._shapes.sampled_rows_for(len(rows))
        indices = padded([row.hidden_index for row in rows], size)
        slots = padded([row.slot for row in rows], size, filler=self._shapes.max_sequences)
        drafts = np.full((size, self._shapes.draft_tokens), self._vocab, np.int32)
        for own, row in zip(drafts, rows, strict=False):
            if row.drafts:
                own[: len(row.drafts)] = row.drafts[::-1]  # the nearest first
        raw = self._head(size, head, hidden, indices)
        tokens = self._choose(size, self._adjust(size, raw, rows, slots, drafts), rows)
        self.last_tokens, self._history, scores = self._record(
            size, self.last_tokens, self._history, slots, drafts, raw, tokens
        )
        return self._pending(len(rows), raw, scores, any(row.params.logprobs for row in rows))

    def score(
        self, head: Array, hidden: Array, indices: list[int], tokens: list[int], with_top: bool
    ) -> list[PendingScores]:
        """Scores given tokens, a few rows of logits at a time."""
        size, pending = self._shapes.scored_rows, []
        for start in range(0, len(indices), size):
            part = slice(start, start + size)
            raw = self._head(size, head, hidden, padded(indices[part], size))
            scores = self._score(size, raw, padded(tokens[part], size))
            pending.append(self._pending(len(indices[part]), raw, scores, with_top))
            # Launching on would allocate every part's logits before the first is freed.
            jax.block_until_ready(pending[-2:-1])
        return pending

    def warm_up(self, head: Array, hidden: Array) -> None:
        """Runs every stage at every size, on a slot that does not exist."""
        slot = self._shapes.max_sequences
        every_stage = SamplingParams(top_k=1, top_p=0.5, presence_penalty=1, logprobs=1)
        self.load_history(slot, History([0], []), every_stage)
        for params in (every_stage, SamplingParams(temperature=0)):
            row = Row(0, slot, params, Draw(0, 0, 0, frozenset({0})))
            for size in self._shapes.sampling_buckets:
                self.sample(head, hidden, [row] * size).wait()
        self.score(head, hidden, [0], [0], with_top=True)

    def _adjust(
        self, size: int, logits: Array, rows: Sequence[Row], slots: np.ndarray, drafts: Any
    ) -> Array:
        active = [adjusts_logits(row.params) for row in rows]
        if any(active):
            settings = penalties.Penalties(
                padded(active, size, np.bool_),
                _setting(rows, "repetition_penalty", size).clip(*_FLOAT_RANGE),
                _setting(rows, "presence_penalty", size),
                _setting(rows, "frequency_penalty", size),
                drafts,
            )
            logits = self._penalise(size, logits, self._history, slots, settings)
        if any(row.draw.banned or row.draw.mask for row in rows):
            banned = np.zeros((size, -(-self._vocab // 8)), np.uint8)
            for index, row in enumerate(rows):
                if row.draw.mask:
                    banned[index] = np.frombuffer(row.draw.mask, np.uint8)
                for token in row.draw.banned:
                    banned[index, token // 8] |= 0x80 >> token % 8
            logits = self._ban(size, logits, banned)
        return logits

    def _choose(self, size: int, logits: Array, rows: Sequence[Row]) -> Array:
        random = [row.params for row in rows if row.params.temperature >= filters.MIN_TEMPERATURE]
        if not random:
            return self._greedy(size, logits, self._real)
        temperature = _setting(rows, "temperature", size)
        gaps = self._temper(size, logits, self._real, temperature, _setting(rows, "min_p", size))
        if any(params.top_k > 0 for params in random):
            gaps = self._top_k(size, gaps, _setting(rows, "top_k", size))
        if any(params.top_p < 1 for params in random):
            gaps = self._top_p(size, gaps, _setting(rows, "top_p", size))
        sources = np.zeros((size, 4), np.uint32)
        sources[: len(rows)] = [draw.noise_source(*row.draw[:3]) for row in rows]
        return self._draw(size, gaps, temperature, sources)

    def _pending(
        self, count: int, raw: Array, scores: logprobs.Scores, with_top: bool
    ) -> PendingScores:
        top = self._likeliest(len(raw), raw, scores.log_total) if with_top else None
        return PendingScores(count, *jax.copy_to_host_async((scores, top)))


def _record(
    last_tokens: Array,
    history: penalties.TokenHistory,
    slots: Array,
    drafts: Array,
    raw: Array,
    tokens: Array,
) -> tuple[Array, penalties.TokenHistory, logprobs.Scores]:
    """A row counts only if the rows before it drew its drafts."""
    before = np.arange(len(tokens))[:, None] - 1 - np.arange(drafts.shape[1])
    counts = ((drafts == raw.shape[1]) | (drafts == tokens[before.clip(0)])).all(axis=1)
    slots = jax.numpy.where(counts, slots, len(last_tokens))
    return (
        last_tokens.at[slots].set(tokens, mode="drop"),
        penalties.count_tokens(history, slots, tokens),
        logprobs.score(raw, tokens),
    )


def _setting(rows: Sequence[Row], name: str, size: int) -> Any:
    values = [min(getattr(row.params, name), _FLOAT_RANGE[1]) for row in rows]
    return padded(values, size, np.float32)
