"""Driving a scheduler without a device."""

from jaxinfer import SamplingParams
from jaxinfer.scheduler.sequence import Sequence


def add(scheduler, tokens, new=100, **fields):
    sequence = Sequence(list(tokens), len(tokens), len(tokens) + new, SamplingParams(), **fields)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    """Schedules a batch and commits it at once."""
    scheduled = scheduler.schedule()
    scheduler.commit_decodes(scheduled, [0] * len(scheduled.decoding))
    for sequence, chunk in zip(scheduled.prefilling, scheduled.batch.chunks, strict=True):
        scheduler.commit_chunk(sequence, chunk, 0 if chunk.samples else None)
    for sequence in scheduled.decoding + scheduled.prefilling:
        if len(sequence.tokens) == sequence.max_length:
            scheduler.finish(sequence)
    return scheduled.batch
