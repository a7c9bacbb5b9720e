"""Driving a scheduler without a device."""

from jaxinfer import SamplingParams
from jaxinfer.scheduler.batch import SparseStats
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
        scheduler.commit_chunk(sequence, chunk, [0] * (1 + chunk.num_forks) * chunk.samples)
        if chunk.sparse:
            scheduler.sparse.commit_segment(sequence, chunk, SparseStats())
    for sequence in scheduled.decoding + scheduled.prefilling:
        if len(sequence.token_ids) == sequence.max_length:
            scheduler.finish(sequence)
    return scheduled.batch
