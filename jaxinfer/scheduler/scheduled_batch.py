"""A batch while it is being built and run, with the sequence of each of its rows."""

from dataclasses import dataclass, field

from jaxinfer.config.sampling import adjusts_logits
from jaxinfer.scheduler.batch import (
    ON_DEVICE,
    Batch,
    Chunk,
    Decodes,
    NewPages,
    NewSequence,
)
from jaxinfer.scheduler.sequence import Sequence


@dataclass(slots=True)
class ScheduledBatch:
    """The host launches a step before it has seen the last one's tokens. So a row's sequence may
    finish or be preempted while the row is in flight. Its epoch has then risen, the row is stale,
    and its result is dropped.
    """

    batch: Batch = field(default_factory=Batch)
    decoding: list[Sequence] = field(default_factory=list)
    decoding_epochs: list[int] = field(default_factory=list)
    prefilling: list[Sequence] = field(default_factory=list)  # One for each chunk.
    prefilling_epochs: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.decoding or self.prefilling)

    @property
    def sequences(self) -> list[Sequence]:
        return self.decoding + self.prefilling

    def is_stale_decode(self, row: int) -> bool:
        return self.decoding_epochs[row] != self.decoding[row].epoch

    def is_stale_chunk(self, number: int) -> bool:
        return self.prefilling_epochs[number] != self.prefilling[number].epoch

    def set_decodes(self, sequences: list[Sequence]) -> None:
        self.decoding = sequences
        self.decoding_epochs = [sequence.epoch for sequence in sequences]
        self.batch.decodes = Decodes(
            slots=[sequence.slot for sequence in sequences],
            positions=[sequence.num_computed_tokens for sequence in sequences],
            token_ids=[ON_DEVICE] * len(sequences),
        )

    def add_chunk(self, sequence: Sequence, chunk: Chunk) -> None:
        self.batch.chunks.append(chunk)
        self.prefilling.append(sequence)
        self.prefilling_epochs.append(sequence.epoch)

    def add_new_sequence(self, sequence: Sequence) -> None:
        """Tells the device who has taken over a slot."""
        new = NewSequence(
            slot=sequence.slot,
            params=sequence.params,
            prompt_length=sequence.prompt_length,
            num_computed_tokens=sequence.num_computed_tokens,
            seed=sequence.seed,
            sample_index=sequence.index,
            stop_ids=sequence.stop_ids,
            history=sequence.history() if adjusts_logits(sequence.params) else None,
            extended_rope=sequence.extended_rope,
            always_banned=sequence.always_banned,
            extras=sequence.extras,
            num_dropped=tuple(table.num_dropped for table in sequence.page_tables),
        )
        self.batch.new_sequences.append(new)

    def add_new_pages(self, sequence: Sequence) -> None:
        """Sends the entries of the sequence's page tables that the device lacks."""
        for pool, table in enumerate(sequence.page_tables):
            first = max(table.num_sent, table.first_held)
            if pages := table.pages[first:]:
                self.batch.new_pages.append(NewPages(sequence.slot, pool, first, pages))
            table.num_sent = len(table.pages)
