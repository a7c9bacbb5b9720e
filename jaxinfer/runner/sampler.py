"""Runs the sampling stages that a step's requests need.

Each stage is its own small program, so options add stages and never multiply compilations.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxinfer.config import SamplingParams
from jaxinfer.model import decoder
from jaxinfer.model.sharding import sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.programs import Compiler, zeros
from jaxinfer.runner.sampling_rows import Row, RowTable
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.sampling import draw, filters, logprobs, penalties
from jaxinfer.scheduler.plan import Draw, History, ScoredToken

Columns = dict[str, np.ndarray]
# Skips the constructor, which is written in Python.
_scored_token: Any = partial(tuple.__new__, ScoredToken)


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
        scored = map(_scored_token, zip(tokens, values, ranks, tops, strict=True))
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
        self._rows = RowTable(shapes)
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

    def sample(
        self, head: Array, hidden: Array, repeats: list[int], rows: Sequence[Row]
    ) -> PendingScores:
        count = len(repeats) + len(rows)
        size = self._shapes.sampled_rows_for(count)
        columns = self._rows.columns(repeats, rows, size)
        drafts = np.full((size, self._shapes.draft_tokens), self._vocab, np.int32)
        for own, row in zip(drafts[len(repeats) :], rows, strict=False):
            if row.drafts:
                own[: len(row.drafts)] = row.drafts[::-1]  # the nearest first
        raw = self._head(size, head, hidden, columns["hidden_index"])
        logits = self._without_banned(
            self._penalised(raw, columns, drafts, size), size, count, rows
        )
        tokens = self._choose(size, logits, columns)
        self.last_tokens, self._history, scores = self._record(
            size, self.last_tokens, self._history, columns["slot"], drafts, raw, tokens
        )
        return self._pending(count, raw, scores, bool(columns["wants_top"].any()))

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
        for params in (every_stage, SamplingParams(), SamplingParams(temperature=0)):
            row = Row(0, slot, params, Draw(0, 0, 0, frozenset({0})))
            for size in self._shapes.sampling_buckets:
                self.sample(head, hidden, [], [row] * size).wait()
        self.score(head, hidden, [0], [0], with_top=True)

    def _penalised(self, logits: Array, columns: Columns, drafts: Any, size: int) -> Array:
        if not columns["adjusts_logits"].any():
            return logits
        settings: list[Any] = [
            columns["adjusts_logits"],
            columns["repetition_penalty"].clip(penalties.SMALLEST),
            columns["presence_penalty"],
            columns["frequency_penalty"],
            drafts,
        ]
        history, slots = self._history, columns["slot"]
        return self._penalise(size, logits, history, slots, penalties.Penalties(*settings))

    def _without_banned(self, logits: Array, size: int, count: int, rows: Sequence[Row]) -> Array:
        """`rows` are the last of `count`. A repeat bans nothing."""
        if not any(row.draw.banned or row.draw.mask for row in rows):
            return logits
        banned = np.zeros((size, -(-self._vocab // 8)), np.uint8)
        for own, row in zip(banned[count - len(rows) :], rows, strict=False):
            if row.draw.mask:
                own[:] = np.frombuffer(row.draw.mask, np.uint8)
            for token in row.draw.banned:
                own[token // 8] |= 0x80 >> token % 8
        return self._ban(size, logits, banned)

    def _choose(self, size: int, logits: Array, columns: Columns) -> Array:
        temperature, top_k, top_p = (columns[name] for name in ("temperature", "top_k", "top_p"))
        is_random = temperature >= filters.MIN_TEMPERATURE
        if not is_random.any():
            return self._greedy(size, logits, self._real)
        gaps = self._temper(size, logits, self._real, temperature, columns["min_p"])
        if (top_k[is_random] > 0).any():
            gaps = self._top_k(size, gaps, top_k)
        has_top_p = bool((top_p[is_random] < 1).any())
        arguments = gaps, temperature, columns["noise_source"], top_p if has_top_p else None
        return self._draw((size, has_top_p), *arguments)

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
