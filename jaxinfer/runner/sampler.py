"""Samples a step's tokens with one program: the shortest chain that its requests allow."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxinfer.model.sharding import sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner import sampling_step
from jaxinfer.runner.model_step import StepState
from jaxinfer.runner.programs import Call, Compiler, named, zeros
from jaxinfer.runner.sampling_rows import list_rows, pad_rows, unpack_rows
from jaxinfer.runner.sampling_step import SamplerState
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.sampling import logprobs, penalties
from jaxinfer.sampling.chain import Stages, chains_for, cheapest_chain, stages_for
from jaxinfer.sampling.settings import LARGEST
from jaxinfer.scheduler.batch import Batch, History, NewSequence, ScoredTokens


class PendingScores(NamedTuple):
    num_rows: int
    scores: logprobs.Scores
    top: logprobs.TopLogprobs | None

    def wait(self) -> ScoredTokens:
        token_ids, values, ranks, _ = np.asarray(self.scores)[:, : self.num_rows]
        scored = ScoredTokens(token_ids.tolist(), values.view(np.float32).tolist(), ranks.tolist())
        if self.top is not None:
            top_ids, top_values = np.asarray(self.top)[:, : self.num_rows]
            pairs = map(zip, top_ids.tolist(), top_values.view(np.float32).tolist())
            scored.top = list(map(list, pairs))
        return scored


def wait_for_all(parts: list[PendingScores]) -> ScoredTokens:
    """Joins the rows of consecutive parts. All have top logprobs, or none has."""
    if not parts:
        return ScoredTokens()
    joined, *rest = (part.wait() for part in parts)
    for scored in rest:
        joined.token_ids += scored.token_ids
        joined.logprobs += scored.logprobs
        joined.ranks += scored.ranks
        if joined.top and scored.top:
            joined.top += scored.top
    return joined


class Sampler:
    """Keeps each slot's last token and penalty counts on the device."""

    def __init__(
        self, compiler: Compiler, spec: ModelSpec, shapes: StepShapes, real_ids: Iterable[int]
    ) -> None:
        self._shapes = shapes
        self._vocab_size = spec.vocab_size
        self._replicated = sharding(compiler.mesh)
        is_real = np.isin(np.arange(spec.vocab_size), np.fromiter(real_ids, np.int64))
        self._is_real = self._upload(is_real)
        self._mask_bytes = math.ceil(spec.vocab_size / 8)
        self._empty_masks: dict[int, Array] = {}
        self._chains = chains_for(shapes.on_cpu, compiler.deterministic)

        # What the host must know of each slot's sequence, to choose a chain and to ban tokens.
        self._stages = np.zeros(shapes.max_sequences, np.int32)
        self._wants_top = np.zeros(shapes.max_sequences, bool)
        self._wants_prompt_top = np.zeros(shapes.max_sequences, bool)
        self._first_stop_position = np.zeros(shapes.max_sequences, np.int64)
        self._stop_ids: dict[int, frozenset[int]] = {}

        self._sample = compiler.program_family(
            lambda size, stages: named("sample", sampling_step.sample, spec, stages), donate=(0,)
        )
        self._top_logprobs = compiler.program_family(lambda size: logprobs.top_logprobs)
        self._score = compiler.program(named("score", sampling_step.score, spec))
        self._reset_slot = compiler.program(penalties.reset_slot, donate=(0,))
        self.reset()

    def reset(self) -> None:
        def per_slot(dtype: str, *shape: int) -> Array:
            return zeros(self._describe(dtype, self._shapes.max_sequences, *shape))

        self.last_tokens = per_slot("int32")
        self._history = penalties.TokenHistory(
            per_slot("int32", self._vocab_size), per_slot("float32", self._vocab_size)
        )

    def add_sequence(self, new: NewSequence) -> None:
        params = new.params
        self._stages[new.slot] = stages_for(params)
        self._wants_top[new.slot] = bool(params.logprobs)
        self._wants_prompt_top[new.slot] = bool(params.prompt_logprobs)
        self._first_stop_position[new.slot] = new.prompt_length + min(params.min_tokens, 2**31)
        self._stop_ids[new.slot] = new.stop_ids
        if new.history:
            self.load_history(new.slot, new.history, params.logit_bias or {})

    def load_history(self, slot: int, history: History, logit_bias: Mapping[int, float]) -> None:
        self._history = self._reset_slot(*self._history_arguments(slot, history, logit_bias))

    def sample(
        self,
        head: Array,
        step: StepState,
        batch: Batch,
        drafts: Drafts | None,
        size_for: Callable[[int], int],
    ) -> list[PendingScores]:
        """Launches one program, or more if there are more rows than the largest has."""
        rows = list_rows(batch, drafts, self._shapes.draft_tokens)
        with_top = bool(self._wants_top[unpack_rows(rows).slots].any())
        most = self._shapes.sampling_buckets[-1]
        # The forks' rows come last and go first, before their parents' tokens count in penalties.
        parts = [rows[:, start : start + most] for start in range(0, rows.shape[1], most)]
        pending = [
            self._sample_rows(head, step, part, size_for(part.shape[1]), batch.masks, with_top)
            for part in reversed(parts)
        ]
        return pending[::-1]

    def score(self, head: Array, hidden: Array, batch: Batch) -> list[PendingScores]:
        """Scores the chunks' targets, a few rows of logits at a time."""
        indices: list[int] = []
        tokens: list[int] = []
        with_top = False
        first = len(batch.decodes)
        for chunk in batch.chunks:
            # A token is scored from the hidden state of the one before it.
            row = first + chunk.first_target - 1 - chunk.start
            indices += range(row, row + len(chunk.targets))
            tokens += chunk.targets
            with_top |= bool(chunk.targets and self._wants_prompt_top[chunk.slot])
            first += len(chunk.token_ids)
        return self._score_tokens(head, hidden, indices, tokens, with_top)

    def calls(self, head: Array, step: StepState) -> Iterator[Call]:
        """Every program that it can run."""
        shapes = self._shapes
        for size in shapes.sampling_buckets:
            for stages in self._chains:
                yield self._padding_call(head, step, size, stages)
        for size in {*shapes.sampling_buckets, shapes.scored_rows}:
            logits = self._describe("float32", size, self._vocab_size)
            yield self._top_logprobs(size), (logits, self._describe("int32", 4, size))
        yield self.scoring_call(head, step)
        yield self._reset_slot, self._history_arguments(0, History([], []), {})

    def warm_up(self, head: Array, step: StepState) -> None:
        """Runs every chain at every size on padding, which leaves live sequences as they are."""
        for size in self._shapes.sampling_buckets:
            for stages in self._chains:
                logits, scores = self._run(self._padding_call(head, step, size, stages))
                self._pending(size, logits, scores, with_top=stages == Stages.ALL).wait()
        self._score_tokens(head, step.hidden, [0], [0], with_top=True)

    def probe(self, head: Array, step: StepState, size: int) -> list[bytes]:
        """Each row's logits and scores for the first hidden state. No sequence is changed."""
        return _bytes_by_row(*self._run(self.probe_call(head, step, size)))

    def probe_scoring(self, head: Array, step: StepState) -> list[bytes]:
        program, arguments = self.scoring_call(head, step)
        return _bytes_by_row(*program(*arguments))

    def scoring_call(self, head: Array, step: StepState) -> Call:
        return self._score, (head, step.hidden, np.zeros((2, self._shapes.scored_rows), np.int32))

    def probe_call(self, head: Array, step: StepState, size: int) -> Call:
        return self._padding_call(head, step, size, Stages.ALL)

    def _sample_rows(
        self,
        head: Array,
        step: StepState,
        rows: np.ndarray,
        size: int,
        masks: Mapping[int, bytes],
        with_top: bool,
    ) -> PendingScores:
        slots, positions = map(np.asarray, unpack_rows(rows)[1:3])
        cannot_stop = positions < self._first_stop_position[slots]
        needed = Stages(int(np.bitwise_or.reduce(self._stages[slots])))
        banned = None
        if masks or cannot_stop.any():
            needed |= Stages.ADJUST
            banned = self._banned_tokens(size, slots, cannot_stop, masks)
        stages = cheapest_chain(self._chains, needed)
        logits, scores = self._run(self._sample_call(head, step, rows, size, stages, banned))
        return self._pending(len(slots), logits, scores, with_top)

    def _score_tokens(
        self, head: Array, hidden: Array, indices: list[int], tokens: list[int], with_top: bool
    ) -> list[PendingScores]:
        size = self._shapes.scored_rows
        pending = []
        for start in range(0, len(indices), size):
            part = slice(start, start + size)
            targets = np.stack([padded(indices[part], size), padded(tokens[part], size)])
            logits, scores = self._score(head, hidden, targets)
            pending.append(self._pending(len(indices[part]), logits, scores, with_top))
            # Launching on would allocate every part's logits before the first is freed.
            jax.block_until_ready(pending[-2:-1])
        return pending

    def _sample_call(
        self,
        head: Array,
        step: StepState,
        rows: np.ndarray,
        size: int,
        stages: Stages,
        banned: np.ndarray | None,
    ) -> Call:
        state = SamplerState(self.last_tokens, None)
        mask: np.ndarray | Array | None = None
        if Stages.ADJUST in stages:
            state = SamplerState(self.last_tokens, self._history)
            mask = self._nothing_banned(size) if banned is None else banned
        rows = pad_rows(rows, size, self._shapes.max_sequences)
        arguments = state, head, step.hidden, step.slot_table, self._is_real, rows, mask
        return self._sample(size, stages), arguments

    def _padding_call(self, head: Array, step: StepState, size: int, stages: Stages) -> Call:
        no_rows = list_rows(Batch(), None, self._shapes.draft_tokens)
        return self._sample_call(head, step, no_rows, size, stages, banned=None)

    def _run(self, call: Call) -> tuple[logprobs.Logits, logprobs.Scores]:
        program, arguments = call
        state, logits, scores = program(*arguments)
        self.last_tokens = state.last_tokens
        self._history = state.history or self._history
        return logits, scores

    def _nothing_banned(self, size: int) -> Array:
        """It stays on the device, since a full batch's mask takes megabytes."""
        if size not in self._empty_masks:
            self._empty_masks[size] = self._upload(np.zeros((size, self._mask_bytes), np.uint8))
        return self._empty_masks[size]

    def _banned_tokens(
        self, size: int, slots: np.ndarray, cannot_stop: np.ndarray, masks: Mapping[int, bytes]
    ) -> np.ndarray:
        """A bit for each row and token."""
        banned = np.zeros((size, self._mask_bytes), np.uint8)
        for row, slot in enumerate(slots.tolist() if masks else ()):
            if mask := masks.get(slot):
                banned[row] = np.frombuffer(mask, np.uint8)
        for row in np.flatnonzero(cannot_stop).tolist():
            for token in self._stop_ids[slots[row]]:
                banned[row, token // 8] |= 0x80 >> token % 8
        return banned

    def _history_arguments(
        self, slot: int, history: History, logit_bias: Mapping[int, float]
    ) -> tuple[Any, ...]:
        counts = 2 * np.bincount(np.array(history.output, int), minlength=self._vocab_size)
        counts[history.prompt] |= 1
        biases = np.zeros(self._vocab_size, np.float32)
        for token, bias in logit_bias.items():
            biases[token] = min(max(bias, -LARGEST), LARGEST)
        return self._history, np.int32(slot), counts.astype(np.int32), biases

    def _pending(
        self, num_rows: int, logits: Array, scores: logprobs.Scores, with_top: bool
    ) -> PendingScores:
        scores.copy_to_host_async()
        if not with_top:
            return PendingScores(num_rows, scores, None)
        top = self._top_logprobs(len(logits))(logits, scores)
        top.copy_to_host_async()
        return PendingScores(num_rows, scores, top)

    def _upload(self, array: np.ndarray) -> Array:
        return jax.make_array_from_callback(array.shape, self._replicated, lambda _: array)

    def _describe(self, dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._replicated)


def _bytes_by_row(logits: logprobs.Logits, scores: logprobs.Scores) -> list[bytes]:
    rows = zip(np.asarray(logits), np.asarray(scores).T, strict=True)
    return [row_logits.tobytes() + row_scores.tobytes() for row_logits, row_scores in rows]
