"""From a batch to a step's bucket, and to the one array that the host uploads for it."""

from itertools import accumulate, chain
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfer.runner.shapes import StepShapes
from jaxinfer.runner.slot_table import HEADER_COLUMNS, PendingUpdates, Updates
from jaxinfer.scheduler.batch import ON_DEVICE, Batch
from pallas_kernels import NO_STATE

HostOrDevice = np.ndarray | Array
StepKind = Literal["prefill", "decode", "sparse"]
# For each decode, the tokens to check after its own.
Drafts = list[list[int]]


class Variant(NamedTuple):
    """The extra inputs that a step's program takes. See `runner/extras`."""

    has_adapters: bool = False
    is_inspected: bool = False  # Whether it adds steering vectors and returns hidden states.


PLAIN = Variant()


class Bucket(NamedTuple):
    """All that a step's program depends on. The steps of an engine come in a few of these."""

    kind: StepKind
    tokens: int
    rows: int
    pages: int  # The step sees so many entries of a row's page table.
    has_states: bool = False
    variant: Variant = PLAIN

    @property
    def state_columns(self) -> int:
        """A row names its source, and a destination for its end or, in decode, for each token."""
        if not self.has_states:
            return 0
        return 1 + (self.tokens // self.rows if self.kind == "decode" else 1)


class StepShape(NamedTuple):
    """How a batch is run."""

    bucket: Bucket
    decodes_apart: bool = True  # If not, attention takes decodes as chunks of one token.


class StepInputs(NamedTuple):
    token_ids: HostOrDevice  # [tokens]
    slots: HostOrDevice  # [rows]
    lengths: HostOrDevice  # [rows] with this step's tokens; 0 for padding
    query_starts: HostOrDevice  # [rows + 1]
    num_decodes: HostOrDevice  # [1] they are the first rows
    states: HostOrDevice  # [rows, state columns]
    updates: Updates  # The changes to the slot table.


def prefill_bucket(shapes: StepShapes, tokens: int) -> Bucket:
    size = shapes.tokens_for(tokens)
    rows = shapes.only_size or min(size, shapes.max_sequences)
    return Bucket("prefill", size, rows, shapes.max_pages, shapes.has_states)


def decode_bucket(shapes: StepShapes, sequences: int, drafts: int = 0) -> Bucket:
    if shapes.only_size:
        return prefill_bucket(shapes, sequences)
    rows = shapes.rows_for(sequences)
    return Bucket("decode", rows * (1 + drafts), rows, shapes.max_pages, shapes.has_states)


def sparse_bucket(shapes: StepShapes, tokens: int, end: int) -> Bucket:
    """Selection works on arrays as long as the page table, so that ends soon after the segment."""
    return Bucket("sparse", shapes.segment_for(tokens), 1, shapes.context_pages_for(end))


def bucket_for(shapes: StepShapes, batch: Batch, drafts: Drafts | None) -> Bucket:
    if not batch.chunks:
        return decode_bucket(shapes, len(batch.decodes), shapes.draft_tokens if drafts else 0)
    if batch.chunks[0].sparse:
        return sparse_bucket(shapes, batch.num_tokens, batch.chunks[0].end)
    return prefill_bucket(shapes, batch.num_tokens)


def every_bucket(shapes: StepShapes, variant: Variant = PLAIN) -> list[Bucket]:
    """The largest of each kind first, since they take longest to compile."""
    buckets = [
        *(prefill_bucket(shapes, size) for size in shapes.token_buckets),
        *(decode_bucket(shapes, size) for size in shapes.row_buckets),
        *(decode_bucket(shapes, size, shapes.draft_tokens) for size in shapes.drafting_buckets),
        *(
            sparse_bucket(shapes, size, end)
            for size in shapes.segment_buckets
            for end in shapes.context_buckets
        ),
    ]
    return [bucket._replace(variant=variant) for bucket in dict.fromkeys(reversed(buckets))]


def update_capacity(shapes: StepShapes, bucket: Bucket, num_pools: int) -> int:
    """Room for the pages that the step's own tokens begin, and for its new sequences' settings."""
    pages = num_pools * (bucket.rows + bucket.tokens // shapes.page_size)
    return pages if bucket.kind == "decode" else pages + HEADER_COLUMNS * bucket.rows


def make_inputs(
    batch: Batch, drafts: Drafts | None, num_drafts: int, shape: StepShape, updates: Updates
) -> StepInputs:
    """With drafts, every decode has `num_drafts` more tokens. Padding rows have slot 0."""
    bucket = shape.bucket
    decodes = batch.decodes
    chunks = batch.chunks
    num_decodes = len(decodes)
    num_rows = len(decodes) + len(chunks)
    decode_size = 1 + num_drafts if drafts else 1
    token_ids = decodes.token_ids
    if drafts:
        # Short drafts are filled up with a real token, since unwritten keys could hold NaN.
        token_ids = [
            token
            for first, proposed in zip(token_ids, drafts, strict=True)
            for token in (first, *proposed, *[ON_DEVICE] * (num_drafts - len(proposed)))
        ]
    token_ids = [*token_ids, *chain.from_iterable(chunk.token_ids for chunk in chunks)]

    tokens = np.zeros(bucket.tokens, np.int32)
    tokens[: len(token_ids)] = token_ids
    slots, starts, sizes = np.zeros((3, bucket.rows), np.int32)
    slots[:num_rows] = decodes.slots + [chunk.slot for chunk in chunks]
    starts[:num_rows] = decodes.positions + [chunk.start for chunk in chunks]
    sizes[:num_decodes] = decode_size
    sizes[num_decodes:num_rows] = [len(chunk.token_ids) for chunk in chunks]
    query_starts = np.zeros(bucket.rows + 1, np.int32)
    sizes.cumsum(out=query_starts[1:])
    num_apart = np.array([num_decodes if shape.decodes_apart else 0], np.int32)
    states = _state_ids(batch, bucket)
    return StepInputs(tokens, slots, starts + sizes, query_starts, num_apart, states, updates)


def _state_ids(batch: Batch, bucket: Bucket) -> np.ndarray:
    """States that were kept for drafts go unused if the proposer had none."""
    ids = np.full((bucket.rows, bucket.state_columns), NO_STATE, np.int32)
    if bucket.has_states:
        for row, (source, destinations) in zip(ids, batch.states, strict=False):
            named = [NO_STATE if source is None else source, *destinations][: len(row)]
            row[: len(named)] = named
    return ids


def pack(inputs: StepInputs) -> np.ndarray:
    return np.concatenate(inputs, axis=None)


def packed_padding(shapes: StepShapes, bucket: Bucket, num_pools: int) -> np.ndarray:
    """The input of a step that has no rows."""
    updates = PendingUpdates(shapes, num_pools).take(update_capacity(shapes, bucket, num_pools))
    return pack(make_inputs(Batch(), None, 0, StepShape(bucket), updates))


def unpack(packed: Array, bucket: Bucket) -> StepInputs:
    rows = bucket.rows
    ends = accumulate([bucket.tokens, rows, rows, rows + 1, 1, rows * bucket.state_columns])
    inputs = StepInputs(*jnp.split(packed, list(ends)))
    return inputs._replace(
        states=inputs.states.reshape(rows, bucket.state_columns),
        updates=inputs.updates.reshape(2, -1),
    )
