"""Drafts from a smaller model, which samples with the target's settings and noise.

The draft model has its own runner and KV cache, but no page allocator: it uses the page ids of the
target's widest pool. It prefills prompts along with the target, but computes output tokens only
when it is asked for drafts, so it costs nothing while speculation has backed off. A page in the
prefix cache may therefore lack the draft model's keys, which are computed when the page is hit.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from jaxtyping import Array

from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.launched import LaunchedStep
from jaxinfer.runner.programs import Call
from jaxinfer.runner.proposer import Proposer
from jaxinfer.runner.runner import Runner
from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.scheduler.batch import (
    NOT_FINITE,
    ON_DEVICE,
    Batch,
    Chunk,
    Decodes,
    History,
    NewPages,
    NewSequence,
)


@dataclass
class _SlotState:
    """How far the draft model has followed one of the target's sequences."""

    sequence: NewSequence
    num_computed_tokens: int
    written_from: int = 0  # Every key from here to `num_computed_tokens` has been written.
    pages: dict[int, int] = field(default_factory=dict)  # By column of the page table.
    token_ids: list[int] = field(default_factory=list)
    # These drafts have keys after the computed tokens, which stay valid if they were accepted.
    computed_drafts: list[int] = field(default_factory=list)


def limit_windows(draft: ModelSpec, target: ModelSpec) -> ModelSpec:
    """Narrows the draft model's attention to the target's widest window, whose pages it uses."""
    limit = target.widest_window
    if limit is None:
        return draft
    layers = []
    for layer in draft.layers:
        if not isinstance(attention := layer.mixer, Attention):
            raise ValueError(
                "speculative_config: the target has a sliding window in every layer, and the "
                f"draft model's {type(attention).__name__} cannot be limited to one"
            )
        narrowed = dataclasses.replace(attention, window=min(attention.window or limit, limit))
        layers.append(dataclasses.replace(layer, mixer=narrowed))
    return dataclasses.replace(draft, layers=tuple(layers))


class DraftModelProposer(Proposer):
    """Drives a second runner, which holds the draft model and mirrors the target's slots."""

    def __init__(self, runner: Runner, target: ModelSpec) -> None:
        self._runner = runner
        self._target = target
        self._window = target.widest_window
        self._target_pool = target.pools.index(self._window)
        self._slots: dict[int, _SlotState] = {}
        self._written_pages: set[int] = set()  # These hold all of the draft model's keys.

    def allocate(self, pages: int) -> None:
        self._runner.allocate(dict.fromkeys(self._runner.spec.pools, pages))

    def release(self) -> None:
        self._runner.release()

    def reset(self) -> None:
        self._written_pages.clear()
        self._runner.reset()

    def on_batch(self, batch: Batch) -> None:
        updates = Batch()
        for new in batch.new_sequences:
            params = new.params.model_copy(update={"logprobs": None})
            sequence = dataclasses.replace(
                new,
                params=params,
                extended_rope=self._extends_rope(new),
                always_banned=None,  # The two vocabularies may be padded differently.
            )
            self._slots[new.slot] = _SlotState(sequence, new.num_computed_tokens)
            updates.new_sequences.append(sequence)
        for pages in batch.new_pages:
            if pages.pool == self._target_pool:
                self._record_pages(pages)
                draft_pools = range(len(self._runner.spec.pools))
                updates.new_pages += [pages._replace(pool=pool) for pool in draft_pools]
        self._runner.update_slots(updates)
        for slot, token_ids in batch.new_token_ids.items():
            self._slots[slot].token_ids += token_ids

    def propose(self, slots: list[int], positions: list[int], count: int) -> list[list[int]]:
        self._restore_histories(slots)
        # Catching up samples the first draft. Each later one is a decode whose input token is
        # still on the device, so the host launches every step before it waits for any.
        chunks = [
            self._catch_up(slot, position, position + 1, samples=True)
            for slot, position in zip(slots, positions, strict=True)
        ]
        steps = self._launch(chunks)
        for offset in range(1, count):
            draft_positions = [position + offset for position in positions]
            decodes = Decodes(slots, draft_positions, [ON_DEVICE] * len(slots))
            steps.append(self._runner.launch_with(Batch(decodes)))

        drafts = sampled_drafts(slots, steps)
        for slot, token_ids in drafts.items():
            self._slots[slot].computed_drafts = token_ids[:-1]  # The last was only sampled.
        return list(drafts.values())

    def observe(self, batch: Batch, hidden: Array, drafts: Drafts | None) -> None:
        self._launch([self._catch_up(chunk.slot, chunk.start, chunk.end) for chunk in batch.chunks])

    def calls(self, hidden: Array) -> Iterator[Call]:
        return self._runner.calls()

    def warm_up(self, hidden: Array) -> None:
        self._runner.warm_up()

    @property
    def device_bytes(self) -> int:
        return self._runner.bytes_without_pool

    def _extends_rope(self, new: NewSequence) -> bool:
        """Whether the draft model uses its extended RoPE frequencies for this sequence.

        Sequences that share a page must agree, so the choice is either the target's or fixed.
        """
        draft = self._runner.spec
        if draft.original_rope_length == self._target.original_rope_length:
            return new.extended_rope
        return draft.extends_rope(self._target.max_length)

    def _record_pages(self, new: NewPages) -> None:
        """Notes a slot's new pages, and rewinds it to the first that lacks the draft's keys."""
        state = self._slots[new.slot]
        page_size = self._runner.shapes.page_size
        for column, page in enumerate(new.pages, new.first_column):
            state.pages[column] = page
            if (column + 1) * page_size > state.sequence.num_computed_tokens:
                self._written_pages.discard(page)  # It has a new owner, or is a fork's copy.
            if page not in self._written_pages:
                state.num_computed_tokens = min(state.num_computed_tokens, column * page_size)

    def _restore_histories(self, slots: list[int]) -> None:
        """Reloads the tokens that penalties count, since rejected drafts were counted too."""
        for slot in slots:
            sequence = self._slots[slot].sequence
            token_ids = self._slots[slot].token_ids
            if sequence.history:
                prompt_length = sequence.prompt_length
                history = History(token_ids[:prompt_length], token_ids[prompt_length:])
                self._runner.sampler.load_history(slot, history, sequence.params.logit_bias or {})

    def _catch_up(self, slot: int, target_start: int, end: int, samples: bool = False) -> Chunk:
        """Returns the chunk that brings the draft model up to `end`, and counts it as computed.

        The target's step computes the tokens from `target_start` to `end`.
        """
        state = self._slots[slot]
        start = state.num_computed_tokens
        for draft in state.computed_drafts:
            if start == target_start or state.token_ids[start] != draft:
                break
            start += 1
        # The pages behind the window may belong to another sequence by now.
        window_start = max(0, target_start - self._window + 1) if self._window else 0
        if start < window_start:
            start = window_start
            state.written_from = window_start
        page_size = self._runner.shapes.page_size
        first_column = max(state.num_computed_tokens, window_start) // page_size
        for column in range(first_column, end // page_size):
            if column * page_size >= state.written_from:
                self._written_pages.add(state.pages[column])
        state.num_computed_tokens = end
        state.computed_drafts = []
        return Chunk(slot, start, state.token_ids[start:end], samples)

    def _launch(self, chunks: list[Chunk]) -> list[LaunchedStep]:
        """Runs the chunks in as many steps as the token budget needs, splitting them to fit."""
        batches: list[Batch] = []
        budget = 0
        for chunk in chunks:
            offset = 0
            while offset < len(chunk.token_ids):
                if not budget:
                    batches.append(Batch())
                    budget = self._runner.shapes.max_tokens
                token_ids = chunk.token_ids[offset : offset + budget]
                is_last = offset + len(token_ids) == len(chunk.token_ids)
                piece = Chunk(
                    chunk.slot, chunk.start + offset, token_ids, chunk.samples and is_last
                )
                _add_to_batch(batches[-1], piece)
                offset += len(token_ids)
                budget -= len(token_ids)
        return [self._runner.launch_with(batch) for batch in batches]


def _add_to_batch(batch: Batch, chunk: Chunk) -> None:
    """Adds a chunk of one token that samples as a decode, since a step of decodes is cheaper."""
    if len(chunk.token_ids) > 1 or not chunk.samples:
        batch.chunks.append(chunk)
        return
    batch.decodes.slots.append(chunk.slot)
    batch.decodes.positions.append(chunk.start)
    batch.decodes.token_ids.append(chunk.token_ids[0])


def sampled_drafts(slots: list[int], steps: list[LaunchedStep]) -> dict[int, list[int]]:
    """Waits for the steps, and returns the tokens that each slot sampled in them."""
    drafts: dict[int, list[int]] = {slot: [] for slot in slots}
    for step in steps:
        batch = step.batch
        sampling = batch.decodes.slots + [chunk.slot for chunk in batch.chunks if chunk.samples]
        for slot, token_id in zip(sampling, step.wait().sampled.token_ids, strict=True):
            # Where the draft model has overflowed, any token will do, since the target checks it.
            drafts[slot].append(0 if token_id == NOT_FINITE else token_id)
    return drafts
