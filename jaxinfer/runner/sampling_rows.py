"""The positions that a step samples at, as the one array that the host uploads for them."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxinfer.runner.step_inputs import Drafts, HostOrDevice
from jaxinfer.scheduler.batch import Batch

NO_DRAFT = -1
_FIXED_FIELDS = 3


class SamplingRows(NamedTuple):
    """The decodes have the first rows. Then come the chunks' rows, or one for each draft."""

    hidden_indices: HostOrDevice  # [rows] among the step's tokens
    slots: HostOrDevice  # [rows] past the last for padding
    positions: HostOrDevice  # [rows] of the token to sample
    drafts: HostOrDevice  # [drafts, rows] those of the sequence that come before the row


def list_rows(batch: Batch, drafts: Drafts | None, num_drafts: int) -> Int[np.ndarray, "_ rows"]:
    """The fields of `SamplingRows`, stacked and without padding."""
    if drafts:
        return _rows_with_drafts(batch, drafts, num_drafts)
    decodes, num_decodes = batch.decodes, len(batch.decodes)
    ends = accumulate(len(chunk.tokens) for chunk in batch.chunks)
    of_chunks = [
        (num_decodes + end - 1, chunk.slot, chunk.end)
        for end, chunk in zip(ends, batch.chunks, strict=True)
        if chunk.samples
    ]
    rows = np.full((_FIXED_FIELDS + num_drafts, num_decodes + len(of_chunks)), NO_DRAFT, np.int32)
    hidden_indices, slots, positions = rows[:_FIXED_FIELDS, :num_decodes]
    hidden_indices[:] = np.arange(num_decodes)
    slots[:] = decodes.slots
    positions[:] = decodes.positions
    positions += 1
    if of_chunks:
        rows[:_FIXED_FIELDS, num_decodes:] = np.transpose(of_chunks)
    return rows


def pad_rows(rows: np.ndarray, size: int, num_slots: int) -> np.ndarray:
    if rows.shape[1] == size:
        return rows
    padded = np.full((len(rows), size), NO_DRAFT, np.int32)
    padded[:_FIXED_FIELDS] = [[0], [num_slots], [0]]
    padded[:, : rows.shape[1]] = rows
    return padded


def unpack_rows(rows: Int[np.ndarray | Array, "_ rows"]) -> SamplingRows:
    return SamplingRows(rows[0], rows[1], rows[2], rows[_FIXED_FIELDS:])


def _rows_with_drafts(batch: Batch, drafts: Drafts, num_drafts: int) -> np.ndarray:
    def row(decode: int, ahead: int) -> list[int]:
        slot, position = batch.decodes.slots[decode], batch.decodes.positions[decode]
        before = drafts[decode][:ahead] + [NO_DRAFT] * (num_drafts - ahead)
        return [decode * (1 + num_drafts) + ahead, slot, position + 1 + ahead, *before]

    rows = [row(decode, 0) for decode in range(len(drafts))]
    rows += [
        row(decode, 1 + n) for decode, proposed in enumerate(drafts) for n in range(len(proposed))
    ]
    return np.array(rows, np.int32).T
