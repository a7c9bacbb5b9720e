"""Drafts from the target's own MTP head, which samples with the target's settings and noise.

The head has a runner and keys of its own, under the target's page ids. It follows every step of the
target, since the hidden states that its keys need are not kept. For each further draft it reads its
own output in their place.

A key depends on the token after it, so the last key that a fork or a prefix hit inherits may be for
another token. That can only make a draft worse.
"""

import weakref
from collections.abc import Iterator
from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array

from jaxinfer.config import SamplingParams
from jaxinfer.runner.programs import Call, named
from jaxinfer.runner.proposer import Proposer
from jaxinfer.runner.runner import Runner
from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.scheduler.batch import ON_DEVICE, Batch, Chunk, Decodes
from jaxinfer.speculation.draft_model import sampled_drafts
from jaxinfer.speculation.last_states import LastHiddenStates
from jaxinfer.speculation.mtp_head import sharing_with

_SAMPLING_SETTINGS = {"temperature", "top_k", "top_p", "min_p"}


class MtpProposer(Proposer):
    def __init__(self, runner: Runner, target: Runner) -> None:
        self._runner = runner
        self._target = weakref.proxy(target)  # It owns this proposer.
        self._own_weights = runner.weights
        self._shapes = runner.shapes
        self._states = LastHiddenStates(runner.spec.hidden_size, target.shapes, target.compiler)
        self._token_ids: dict[int, list[int]] = {}
        # The last key of these slots was computed with a draft, which may have been wrong.
        self._unsettled: set[int] = set()
        self._feed = runner.compiler.program_family(
            lambda num_rows, source_rows: named("feed", _feed, num_rows), donate=(0,)
        )

    def allocate(self, pages: int) -> None:
        self._runner.allocate({None: pages})
        self._states.reset()

    def release(self) -> None:
        self._runner.release()

    def reset(self) -> None:
        self._runner.reset()
        self._states.reset()

    def on_batch(self, batch: Batch) -> None:
        # `update_weights` may have replaced the arrays that the two share.
        self._runner.weights = sharing_with(self._target.weights, self._own_weights)
        new_sequences = []
        for new in batch.new_sequences:
            self._token_ids[new.slot] = []
            self._unsettled.discard(new.slot)
            # Penalties would count rejected drafts too, so the head samples without them.
            params = SamplingParams(**new.params.model_dump(include=_SAMPLING_SETTINGS))
            new_sequences.append(replace(new, params=params, history=None))
        self._runner.update_slots(Batch(new_sequences=new_sequences, new_pages=batch.new_pages))
        for slot, token_ids in batch.new_token_ids.items():
            self._token_ids[slot] += token_ids

    def propose(self, slots: list[int], positions: list[int], count: int) -> list[list[int]]:
        token_ids = self._go_back(slots, positions)
        steps = []
        for offset in range(count):
            ahead = Decodes(slots, [position + offset for position in positions], token_ids)
            behind = replace(ahead, positions=[position - 1 for position in ahead.positions])
            # The head is one position behind its token, whose own position decides the noise.
            steps.append(
                self._runner.sample(Batch(ahead), None, self._runner.compute(Batch(behind)))
            )
            token_ids = [ON_DEVICE] * len(slots)
        return list(sampled_drafts(slots, steps).values())

    def observe(self, batch: Batch, hidden: Array, drafts: Drafts | None) -> None:
        """Runs the target's rows again, each with the token that follows it."""
        self._settle(batch.decodes)
        self._states.store(batch, hidden, drafts)
        self._take_hidden(hidden, self._rows_to_feed(bool(batch.chunks)))
        decodes = replace(batch.decodes, token_ids=[ON_DEVICE] * len(batch.decodes))
        if drafts:
            self._unsettled.update(decodes.slots)
            decodes.token_ids = [own[0] if own else ON_DEVICE for own in drafts]
            drafts = [own[1:] for own in drafts]
        chunks = [Chunk(chunk.slot, chunk.start, self._following(chunk)) for chunk in batch.chunks]
        self._runner.compute(Batch(decodes, chunks, page_copies=batch.page_copies), drafts)

    def calls(self, hidden: Array) -> Iterator[Call]:
        self.on_batch(Batch())
        yield from self._runner.calls()
        yield from self._states.calls(hidden)
        for source, num_rows in self._every_feed(hidden):
            arguments = self._runner.state.hidden, source, self._target.sampler.last_tokens
            yield self._feed(num_rows, len(source)), arguments

    def warm_up(self, hidden: Array) -> None:
        self.on_batch(Batch())
        self._runner.warm_up()
        self._states.store(Batch(), hidden, None)
        for source, num_rows in self._every_feed(hidden):
            self._take_hidden(source, num_rows)

    @property
    def device_bytes(self) -> int:
        return self._runner.bytes_without_pool + self._states.device_bytes

    def _go_back(self, slots: list[int], positions: list[int]) -> list[int]:
        """Prepares a step at the positions before these, and returns its tokens."""
        self._unsettled.difference_update(slots)
        num_rows = self._shapes.rows_for(len(slots))
        self._take_hidden(self._states.before(slots, positions, num_rows), num_rows)
        return [self._token_ids[slot][-1] for slot in slots]

    def _settle(self, decodes: Decodes) -> None:
        """Computes the last key again for rows that `propose` has not done that for."""
        rows = [row for row, slot in enumerate(decodes.slots) if slot in self._unsettled]
        if rows:
            slots = [decodes.slots[row] for row in rows]
            positions = [decodes.positions[row] for row in rows]
            token_ids = self._go_back(slots, positions)
            behind = [position - 1 for position in positions]
            self._runner.compute(Batch(Decodes(slots, behind, token_ids)))

    def _following(self, chunk: Chunk) -> list[int]:
        known = self._token_ids[chunk.slot][chunk.start + 1 : chunk.end + 1]
        return [*known, ON_DEVICE] if chunk.samples else known

    def _rows_to_feed(self, has_chunks: bool) -> int:
        shapes = self._shapes
        most_decoded = shapes.row_buckets[-1] * (1 + shapes.draft_tokens)
        return shapes.largest_step if has_chunks else min(most_decoded, shapes.largest_step)

    def _every_feed(self, hidden: Array) -> Iterator[tuple[Array, int]]:
        for has_chunks in (False, True):
            yield hidden, self._rows_to_feed(has_chunks)
        for num_rows in self._shapes.drafting_buckets:
            yield self._states.before([], [], num_rows), num_rows

    def _take_hidden(self, source: Array, num_rows: int) -> None:
        """Gives the head's next step its hidden states, and the tokens that the target sampled."""
        runner = self._runner
        hidden, runner.sampler.last_tokens = self._feed(num_rows, len(source))(
            runner.state.hidden, source, self._target.sampler.last_tokens
        )
        runner.state = runner.state._replace(hidden=hidden)


def _feed(num_rows: int, hidden: Array, source: Array, last_tokens: Array) -> tuple[Array, Array]:
    return hidden.at[:num_rows].set(source[:num_rows]), jnp.copy(last_tokens)
