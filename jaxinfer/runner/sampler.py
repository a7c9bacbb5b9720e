"""Samples a step's tokens with one program: the shortest chain that its requests allow.

Rows that need another LM head, or logits processors, are sampled apart. So the others keep their
program, and their bits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxinfer.config.engine import LogprobsMode
from jaxinfer.config.sampling import ALL_LOGPROBS
from jaxinfer.model.linear import PackedWeight
from jaxinfer.model.sharding import sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner import sampling_step
from jaxinfer.runner.arrays import upload, zeros
from jaxinfer.runner.banned_tokens import BannedTokens
from jaxinfer.runner.logits_processors import run_processors
from jaxinfer.runner.model_step import StepState
from jaxinfer.runner.pending_scores import PendingScores
from jaxinfer.runner.programs import Call, Compiler, Program, named
from jaxinfer.runner.sampling_rows import list_rows, pad_rows, unpack_rows
from jaxinfer.runner.sampling_step import GivenLogits, SamplerState
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.sampling import logprobs, penalties
from jaxinfer.sampling.chain import Stages, chains_for, cheapest_chain, stages_for
from jaxinfer.sampling.settings import LARGEST
from jaxinfer.scheduler.batch import Batch, History, NewSequence

Head = Array | PackedWeight


class Heads(NamedTuple):
    base: Head
    by_slot: Mapping[int, Array]  # An adapter may have its own.


class _Group(NamedTuple):
    """Rows that one launch can take."""

    head: Head
    places: Sequence[int]
    has_processors: bool = False


class Sampler:
    """Keeps each slot's last token and penalty counts on the device."""

    def __init__(
        self,
        compiler: Compiler,
        spec: ModelSpec,
        shapes: StepShapes,
        real_ids: Iterable[int],
        mode: LogprobsMode,
    ) -> None:
        self._shapes = shapes
        self._vocab_size = spec.vocab_size
        self._replicated = sharding(compiler.mesh)
        is_real = np.isin(np.arange(spec.vocab_size), np.fromiter(real_ids, np.int64))
        self._is_real = upload(is_real, self._replicated)
        self._banned = BannedTokens(is_real, shapes.max_sequences)
        self._empty_masks: dict[int, Array] = {}
        self._chains = chains_for(shapes.on_cpu, compiler.deterministic)
        self._reports_processed = mode.startswith("processed")
        self._reports_logits = mode.endswith("logits")

        # What the host must know of each slot's sequence, to choose its programs.
        self._stages = np.zeros(shapes.max_sequences, np.int32)
        self._num_top = np.zeros(shapes.max_sequences, np.int32)
        self._num_prompt_top = np.zeros(shapes.max_sequences, np.int32)

        # The keys that a function ignores stand for the shapes of its arguments.
        sample = partial(sampling_step.sample, reports_processed=self._reports_processed)
        self._sample: Callable[..., Program] = cache(
            lambda stages, *shapes: _sample_program(compiler, sample, spec, stages)
        )
        self._logits = compiler.program_family(
            lambda *shapes: named("logits", sampling_step.logits_at, spec)
        )
        self._score = compiler.program_family(
            lambda *shapes: named("score", sampling_step.score, spec)
        )
        self._top_logprobs = compiler.program_family(lambda *shapes: logprobs.top_logprobs)
        self._reset_slot = compiler.program(penalties.reset_slot, donate=(0,))
        self.reset()

    def release(self) -> None:
        for array in self._history:
            array.delete()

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
        self._num_top[new.slot] = params.logprobs or 0
        self._num_prompt_top[new.slot] = params.prompt_logprobs or 0
        self._banned.add_sequence(new)
        if new.history:
            self.load_history(new.slot, new.history, params.logit_bias or {})

    def load_history(self, slot: int, history: History, logit_bias: Mapping[int, float]) -> None:
        self._history = self._reset_slot(*self._history_arguments(slot, history, logit_bias))

    def sample(
        self,
        heads: Heads,
        step: StepState,
        batch: Batch,
        drafts: Drafts | None,
        size_for: Callable[[int], int],
    ) -> list[PendingScores]:
        """Launches one program, or more if there are more rows than the largest has."""
        rows = list_rows(batch, drafts, self._shapes.draft_tokens)
        slots = np.asarray(unpack_rows(rows).slots)
        with_top = bool(self._num_top[slots].any())
        groups = _in_groups(heads, slots, batch.processors, self._shapes.sampling_buckets[-1])
        pending = []
        # The forks' rows come last and go first, before their parents' tokens count in penalties.
        for group in reversed(groups):
            is_usual = type(group.head) is type(heads.base) and not group.has_processors
            # A deterministic engine has compared only the usual program's sizes with each other.
            size = 0 if is_usual else self._shapes.reference_sampled_rows
            own_rows = rows if len(groups) == 1 else rows[:, group.places]
            size = size or size_for(len(group.places))
            pending.append(self._sample_rows(group, step, own_rows, size, batch, with_top))
        return pending

    def score(self, heads: Heads, hidden: Array, batch: Batch) -> list[PendingScores]:
        """Scores the chunks' targets, a few rows of logits at a time."""
        targets: list[tuple[int, int, int]] = []
        first = len(batch.decodes)
        for chunk in batch.chunks:
            # A token is scored from the hidden state of the one before it.
            row = first + chunk.first_target - 1 - chunk.start
            targets += [
                (index, token, chunk.slot) for index, token in enumerate(chunk.targets, row)
            ]
            first += len(chunk.token_ids)
        if not targets:
            return []
        indices, tokens, slots = np.array(targets, np.int32).T
        num_top = self._num_prompt_top[slots]
        size = self._shapes.scored_rows
        pending: list[PendingScores] = []
        for head, places, _ in _in_groups(heads, slots, {}, size):
            own = np.stack([padded(indices[places], size), padded(tokens[places], size)])
            logits, scores = self._score(type(head))(head, hidden, own)
            pending.append(PendingScores(places, indices[places], scores))
            self._fetch(pending[-1], logits, num_top[places], with_top=bool(num_top.any()))
            # Launching on would allocate every part's logits before the first is freed.
            jax.block_until_ready([(part.scores, part.top) for part in pending[-2:-1]])
        return pending

    def calls(self, head: Head, step: StepState) -> Iterator[Call]:
        """Every program that it runs for the model's own head."""
        shapes = self._shapes
        for size in shapes.sampling_buckets:
            for stages in self._chains:
                yield self._padding_call(head, step, size, stages)
        score_shapes = {(4 + self._reports_processed, size) for size in shapes.sampling_buckets}
        for shape in sorted({*score_shapes, (4, shapes.scored_rows)}):
            logits = self._describe("float32", shape[1], self._vocab_size)
            yield self._top_logprobs(shape), (logits, self._describe("int32", *shape))
        yield self.scoring_call(head, step)
        yield self._reset_slot, self._history_arguments(0, History([], []), {})

    def warm_up(self, head: Head, step: StepState) -> None:
        """Runs every chain at every size on padding, which leaves live sequences as they are."""
        for size in self._shapes.sampling_buckets:
            for stages in self._chains:
                logits, scores = self._run(self._padding_call(head, step, size, stages))
            jax.block_until_ready(self._top_logprobs(scores.shape)(logits, scores))
        program, arguments = self.scoring_call(head, step)
        logits, scores = program(*arguments)
        self._top_logprobs(scores.shape)(logits, scores)

    def probe(self, head: Head, step: StepState, size: int) -> list[bytes]:
        """Each row's logits and scores for the first hidden state. No sequence is changed."""
        return _bytes_by_row(*self._run(self.probe_call(head, step, size)))

    def probe_scoring(self, head: Head, step: StepState) -> list[bytes]:
        program, arguments = self.scoring_call(head, step)
        return _bytes_by_row(*program(*arguments))

    def scoring_call(self, head: Head, step: StepState) -> Call:
        targets = np.zeros((2, self._shapes.scored_rows), np.int32)
        return self._score(type(head)), (head, step.hidden, targets)

    def probe_call(self, head: Head, step: StepState, size: int) -> Call:
        return self._padding_call(head, step, size, Stages.ALL)

    def _sample_rows(
        self,
        group: _Group,
        step: StepState,
        rows: np.ndarray,
        size: int,
        batch: Batch,
        with_top: bool,
    ) -> PendingScores:
        hidden_indices, slots, positions = map(np.asarray, unpack_rows(rows)[:3])
        needed = Stages(int(np.bitwise_or.reduce(self._stages[slots])))
        banned = self._banned.of_rows(size, slots, positions, batch.masks)
        given = None
        errors: dict[int, str] = {}
        if group.has_processors:
            indices = padded(hidden_indices, size)
            raw, finite = self._logits(size, type(group.head))(group.head, step.hidden, indices)
            edited = np.array(raw)
            for row, slot in enumerate(slots.tolist()):
                try:
                    # A row that the model has spoiled fails for that reason.
                    if np.isfinite(edited[row]).all():
                        edited[row] = run_processors(batch.processors[slot], edited[row])
                except ValueError as error:
                    errors[row] = str(error)
            banned = self._banned.nothing(size) if banned is None else banned
            banned |= np.packbits(edited == -np.inf, axis=1)
            given = GivenLogits(raw, finite, edited.clip(-LARGEST, LARGEST))
            needed = Stages.ALL
        if banned is not None:
            needed |= Stages.ADJUST
            errors = self._banned.errors(banned[: len(slots)]) | errors
        stages = cheapest_chain(self._chains, needed)
        call = self._sample_call(group.head, step, rows, size, stages, banned, given)
        logits, scores = self._run(call)
        pending = PendingScores(group.places, hidden_indices, scores, errors=errors)
        self._fetch(pending, logits, self._num_top[slots], with_top)
        return pending

    def _sample_call(
        self,
        head: Head,
        step: StepState,
        rows: np.ndarray,
        size: int,
        stages: Stages,
        banned: np.ndarray | None = None,
        given: GivenLogits | None = None,
    ) -> Call:
        state = SamplerState(self.last_tokens, None)
        mask: np.ndarray | Array | None = None
        if Stages.ADJUST in stages:
            state = SamplerState(self.last_tokens, self._history)
            mask = self._nothing_banned(size) if banned is None else banned
        rows = pad_rows(rows, size, self._shapes.max_sequences)
        arguments = state, head, step.hidden, step.slot_table, self._is_real, rows, mask, given
        return self._sample(stages, size, type(head), given is None), arguments

    def _padding_call(self, head: Head, step: StepState, size: int, stages: Stages) -> Call:
        no_rows = list_rows(Batch(), None, self._shapes.draft_tokens)
        return self._sample_call(head, step, no_rows, size, stages)

    def _run(self, call: Call) -> tuple[logprobs.Logits, logprobs.Scores]:
        program, arguments = call
        state, logits, scores = program(*arguments)
        self.last_tokens = state.last_tokens
        self._history = state.history or self._history
        return logits, scores

    def _nothing_banned(self, size: int) -> Array:
        """It stays on the device, since a full batch's mask takes megabytes."""
        if size not in self._empty_masks:
            self._empty_masks[size] = upload(self._banned.nothing(size), self._replicated)
        return self._empty_masks[size]

    def _history_arguments(
        self, slot: int, history: History, logit_bias: Mapping[int, float]
    ) -> tuple[Any, ...]:
        counts = 2 * np.bincount(np.array(history.output, int), minlength=self._vocab_size)
        counts[history.prompt] |= 1
        biases = np.zeros(self._vocab_size, np.float32)
        for token, bias in logit_bias.items():
            biases[token] = min(max(bias, -LARGEST), LARGEST)
        return self._history, np.int32(slot), counts.astype(np.int32), biases

    def _fetch(
        self, pending: PendingScores, logits: Array, num_top: np.ndarray, with_top: bool
    ) -> None:
        """Starts the transfer of what the rows report."""
        pending.reports_logits = self._reports_logits
        pending.scores.copy_to_host_async()
        if not with_top:
            return
        pending.top = self._top_logprobs(pending.scores.shape)(logits, pending.scores)
        pending.top.copy_to_host_async()
        # This waits for the step, so that a long prompt's logits never pile up on the device.
        for row in np.flatnonzero(num_top == ALL_LOGPROBS).tolist():
            pending.whole_rows[row] = np.asarray(logits)[row].copy()

    def _describe(self, dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._replicated)


def _in_groups(
    heads: Heads, slots: np.ndarray, processors: Mapping[int, object], most: int
) -> list[_Group]:
    """A slot's rows stay in order, and no group has more than `most`."""
    groups = [_Group(heads.base, range(len(slots)))]
    if heads.by_slot or processors:
        alike: dict[tuple[int, bool], list[int]] = defaultdict(list)
        for place, slot in enumerate(slots.tolist()):
            alike[id(heads.by_slot.get(slot)), slot in processors].append(place)
        groups = [
            _Group(heads.by_slot.get(slots[places[0]], heads.base), places, has_processors)
            for (_, has_processors), places in alike.items()
        ]
    return [
        group._replace(places=group.places[start : start + most])
        for group in groups
        for start in range(0, len(group.places), most)
    ]


def _bytes_by_row(logits: logprobs.Logits, scores: logprobs.Scores) -> list[bytes]:
    rows = zip(np.asarray(logits), np.asarray(scores).T, strict=True)
    return [row_logits.tobytes() + row_scores.tobytes() for row_logits, row_scores in rows]


def _sample_program(
    compiler: Compiler, sample: Callable[..., Any], spec: ModelSpec, stages: Stages
) -> Program:
    """As a method it would put the sampler in a cycle, and its arrays would outlive the engine."""
    # The other chains' noise and cutoffs need their arithmetic to be done as it is written.
    spec = replace(spec, reorders_sums=stages == Stages.GREEDY and compiler.may_reorder_sums)
    return compiler.program(
        named("sample", sample, spec, stages), donate=(0,), reorders_sums=spec.reorders_sums
    )
