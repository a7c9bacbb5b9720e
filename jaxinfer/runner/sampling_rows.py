"""The positions that a step samples at, as the one array that the host uploads for them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxinfer.runner.step_inputs import Drafts, HostOrDevice
from jaxinfer.scheduler.batch import Batch

NO_DRAFT = -1
_FIXED_FIELDS = 4


class SamplingRows(NamedTuple):
    """The decodes have the first rows. Then come a row for each draft, or the chunks' rows followed
    by those of their forks."""

    hidden_indices: HostOrDevice  # [rows] Among the step's tokens.
    slots: HostOrDevice  # [rows] Padding has a slot past the last.
    positions: HostOrDevice  # [rows] Of the token to sample.
    # [rows] A fork has no slot yet. It samples with its parent's, at a sample index so much higher.
    fork_offsets: HostOrDevice
    drafts: HostOrDevice  # [drafts, rows] Those of the sequence that come before the row.


def list_rows(batch: Batch, drafts: Drafts | None, num_drafts: int) -> Int[np.ndarray, "_ rows"]:
    """The fields of `SamplingRows`, stacked and without padding."""
    if drafts:
        return _rows_with_drafts(batch, drafts, num_drafts)
    num_decodes = len(batch.decodes)
    of_chunks = _rows_of_chunks(batch)
    rows = np.full((_FIXED_FIELDS + num_drafts, num_decodes + len(of_chunks)), NO_DRAFT, np.int32)
    hidden_indices, slots, positions, fork_offsets = rows[:_FIXED_FIELDS, :num_decodes]
    hidden_indices[:] = np.arange(num_decodes)
    slots[:] = batch.decodes.slots
    positions[:] = batch.decodes.positions
    positions += 1
    fork_offsets[:] = 0
    if of_chunks:
        rows[:_FIXED_FIELDS, num_decodes:] = np.transpose(of_chunks)
    return rows


def pad_rows(rows: np.ndarray, size: int, num_slots: int) -> np.ndarray:
    if rows.shape[1] == size:
        return rows
    padded = np.full((len(rows), size), NO_DRAFT, np.int32)
    padded[:_FIXED_FIELDS] = [[0], [num_slots], [0], [0]]
    padded[:, : rows.shape[1]] = rows
    return padded


def unpack_rows(rows: Int[np.ndarray | Array, "_ rows"]) -> SamplingRows:
    return SamplingRows(rows[0], rows[1], rows[2], rows[3], rows[_FIXED_FIELDS:])


def _rows_of_chunks(batch: Batch) -> list[tuple[int, int, int, int]]:
    rows = []
    fork_rows: list[tuple[int, int, int, int]] = []
    last_index = len(batch.decodes) - 1
    for chunk in batch.chunks:
        last_index += len(chunk.token_ids)
        if chunk.samples:
            row = (last_index, chunk.slot, chunk.end)
            rows.append((*row, 0))
            fork_rows += [(*row, offset) for offset in range(1, chunk.num_forks + 1)]
    return rows + fork_rows


def _rows_with_drafts(batch: Batch, drafts: Drafts, num_drafts: int) -> np.ndarray:
    def row(decode: int, ahead: int) -> list[int]:
        hidden_index = decode * (1 + num_drafts) + ahead
        position = batch.decodes.positions[decode] + 1 + ahead
        before = drafts[decode][:ahead] + [NO_DRAFT] * (num_drafts - ahead)
        return [hidden_index, batch.decodes.slots[decode], position, 0, *before]

    rows = [row(decode, 0) for decode in range(len(drafts))]
    for decode, proposed in enumerate(drafts):
        rows += [row(decode, ahead) for ahead in range(1, len(proposed) + 1)]
    return np.array(rows, np.int32).T
