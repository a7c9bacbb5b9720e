"""Drafts from a smaller model, which samples with the target's settings and noise.

It has a pool of its own under the page numbers of the target's widest pool. It computes prompts
with the target, and output only when it is asked for drafts, so it costs nothing while speculation
has backed off. A page that the target has cached may therefore lack the draft model's keys, and
those are computed when the page is hit.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from jaxtyping import Array

from jaxinfer.model.mixers.attention import attention_layers
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.launched import LaunchedStep
from jaxinfer.runner.programs import Call
from jaxinfer.runner.proposer import Proposer
from jaxinfer.runner.runner import Runner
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
class _Followed:
    sequence: NewSequence
    computed: int
    written_from: int = 0  # every key from here to `computed` has been written
    pages: dict[int, int] = field(default_factory=dict)  # by column of its page table
    tokens: list[int] = field(default_factory=list)
    guessed: list[int] = field(default_factory=list)  # computed after those, but maybe wrong


def within_sight(draft: ModelSpec, target: ModelSpec) -> ModelSpec:
    """The draft cannot look further back than the target keeps pages."""
    if (limit := target.widest_window) is None:
        return draft
    layers = []
    for layer, attention in zip(draft.layers, attention_layers(draft), strict=True):
        narrowed = dataclasses.replace(attention, window=min(attention.window or limit, limit))
        layers.append(dataclasses.replace(layer, mixer=narrowed))
    return dataclasses.replace(draft, layers=tuple(layers))


class ModelProposer(Proposer):
    def __init__(self, runner: Runner, target: ModelSpec) -> None:
        self._runner, self._window = runner, target.widest_window
        self._pool = target.windows.index(self._window)
        self._target = target
        self._slots: dict[int, _Followed] = {}
        self._written_pages: set[int] = set()  # those that have all of the draft model's keys

    def allocate(self, pages: int) -> None:
        self._written_pages.clear()
        if hasattr(self._runner, "state"):
            self._runner.reset()
        else:
            self._runner.allocate(dict.fromkeys(self._runner.spec.windows, pages))

    def on_batch(self, batch: Batch) -> None:
        changes = Batch()
        for new in batch.new_sequences:
            params = new.params.model_copy(update={"logprobs": None})
            sequence = dataclasses.replace(
                new, params=params, extended_rope=self._extends_rope(new)
            )
            self._slots[new.slot] = _Followed(sequence, new.num_computed_tokens)
            changes.new_sequences.append(sequence)
        for pages in batch.new_pages:
            if pages.pool == self._pool:
                self._take_pages(pages)
                pools = range(len(self._runner.spec.windows))
                changes.new_pages += [pages._replace(pool=pool) for pool in pools]
        self._runner.update_slots(changes)
        for slot, token_ids in batch.new_token_ids.items():
            self._slots[slot].tokens += token_ids

    def propose(self, slots: list[int], positions: list[int], count: int) -> list[list[int]]:
        self._restore_histories(slots)
        firsts = [
            self._missing(slot, position, position + 1, samples=True)
            for slot, position in zip(slots, positions, strict=True)
        ]
        steps = self._launch(firsts)
        for ahead in range(1, count):
            following = [position + ahead for position in positions]
            decodes = Decodes(slots, following, [ON_DEVICE] * len(slots))
            steps.append(self._runner.launch_with(Batch(decodes)))

        drafts: dict[int, list[int]] = {slot: [] for slot in slots}
        for step in steps:
            for slot, token in _sampled_tokens(step):
                drafts[slot].append(token)
        for slot, tokens in drafts.items():
            self._slots[slot].guessed = tokens[:-1]
        return list(drafts.values())

    def observe(self, batch: Batch, hidden: Array, num_drafts: int) -> None:
        self._launch([self._missing(chunk.slot, chunk.start, chunk.end) for chunk in batch.chunks])

    def calls(self, hidden: Array) -> Iterator[Call]:
        return self._runner.calls()

    def warm_up(self, hidden: Array) -> None:
        self._runner.warm_up()

    @property
    def device_bytes(self) -> int:
        return self._runner.bytes_without_pool

    def _extends_rope(self, new: NewSequence) -> bool:
        """The choice must be the same for all who share a page, so it is the target's or fixed."""
        draft, target = self._runner.spec, self._target
        if draft.original_rope_length == target.original_rope_length:
            return new.extended_rope
        return draft.extends_rope(target.max_length)

    def _take_pages(self, new: NewPages) -> None:
        followed, page_size = self._slots[new.slot], self._runner.shapes.page_size
        for column, page in enumerate(new.pages, new.first_column):
            followed.pages[column] = page
            if (column + 1) * page_size > followed.sequence.num_computed_tokens:
                self._written_pages.discard(page)  # It has a new owner, or is a fork's copy.
            if page not in self._written_pages:
                followed.computed = min(followed.computed, column * page_size)

    def _restore_histories(self, slots: list[int]) -> None:
        """The penalties have counted the last drafts, right or wrong."""
        for slot in slots:
            sequence, tokens = self._slots[slot].sequence, self._slots[slot].tokens
            if sequence.history:
                history = History(
                    tokens[: sequence.prompt_length], tokens[sequence.prompt_length :]
                )
                self._runner.sampler.load_history(slot, history, sequence.params.logit_bias or {})

    def _missing(self, slot: int, target_start: int, end: int, samples: bool = False) -> Chunk:
        """What the draft model has yet to compute, when the target computes up to `end`."""
        followed = self._slots[slot]
        start = followed.computed
        for guess in followed.guessed:
            if start == target_start or followed.tokens[start] != guess:
                break
            start += 1
        # The pages behind the window may be someone else's by now.
        first_held = max(0, target_start - self._window + 1) if self._window else 0
        if start < first_held:
            start = followed.written_from = first_held
        page_size = self._runner.shapes.page_size
        for column in range(max(followed.computed, first_held) // page_size, end // page_size):
            if column * page_size >= followed.written_from:
                self._written_pages.add(followed.pages[column])
        followed.computed, followed.guessed = end, []
        return Chunk(slot, start, followed.tokens[start:end], samples)

    def _launch(self, chunks: list[Chunk]) -> list[LaunchedStep]:
        """In as many steps as their tokens need."""
        batches: list[Batch] = []
        room = 0
        for whole in chunks:
            done = 0
            while done < len(whole.token_ids):
                if not room:
                    batches.append(Batch())
                    room = self._runner.shapes.max_tokens
                tokens = whole.token_ids[done : done + room]
                samples = whole.samples and done + len(tokens) == len(whole.token_ids)
                _add_row(batches[-1], Chunk(whole.slot, whole.start + done, tokens, samples))
                done += len(tokens)
                room -= len(tokens)
        return [self._runner.launch_with(batch) for batch in batches]


def _add_row(batch: Batch, chunk: Chunk) -> None:
    """One token that is sampled from is a decode, since a step of those alone is cheaper."""
    if len(chunk.token_ids) > 1 or not chunk.samples:
        batch.chunks.append(chunk)
        return
    batch.decodes.slots.append(chunk.slot)
    batch.decodes.positions.append(chunk.start)
    batch.decodes.token_ids.append(chunk.token_ids[0])


def _sampled_tokens(step: LaunchedStep) -> Iterator[tuple[int, int]]:
    """With their slots. Any token will do where the draft model has overflowed."""
    batch = step.batch
    slots = batch.decodes.slots + [chunk.slot for chunk in batch.chunks if chunk.samples]
    token_ids = step.wait().sampled.token_ids
    return zip(slots, [0 if token == NOT_FINITE else token for token in token_ids], strict=True)
