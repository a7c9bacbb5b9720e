"""The positions that a step samples at, as columns of settings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxinfer.config import SamplingParams, adjusts_logits
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.sampling.draw import noise_source
from jaxinfer.sampling.penalties import LARGEST
from jaxinfer.scheduler.plan import Draw

_SETTINGS = (
    "temperature",
    "min_p",
    "top_k",
    "top_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_RECORD = np.dtype(
    [
        ("hidden_index", np.int32),
        ("slot", np.int32),
        ("noise_source", np.uint32, 4),  # the last is the output position
        ("adjusts_logits", bool),
        ("wants_top", bool),
        *((name, np.float32) for name in _SETTINGS),
    ]
)


class Row(NamedTuple):
    """One position to sample at. A sequence may have several in a step."""

    hidden_index: int
    slot: int
    params: SamplingParams
    draw: Draw
    drafts: Sequence[int] = ()  # before it; the rows that check them come just before it too


class RowTable:
    """Keeps each slot's last row, for its repeats."""

    def __init__(self, shapes: StepShapes) -> None:
        self._nowhere = shapes.max_sequences
        self._last = np.zeros(self._nowhere + 1, _RECORD)

    def columns(self, repeats: list[int], rows: Sequence[Row], size: int) -> dict[str, np.ndarray]:
        """The repeats come first, as they do among the hidden states."""
        records, count = np.zeros(size, _RECORD), len(repeats)
        records["slot"] = self._nowhere
        records[:count] = self._last.take(np.array(repeats, int))
        records["hidden_index"][:count] = np.arange(count)
        records["noise_source"][:count, -1] += 1
        records[count : count + len(rows)] = np.array([_record(row) for row in rows], _RECORD)
        self._last.put(records["slot"], records)
        return {name: np.ascontiguousarray(records[name]) for name in _RECORD.names or ()}


def _record(row: Row) -> tuple[object, ...]:
    params = row.params
    settings = [min(getattr(params, name), LARGEST) for name in _SETTINGS]
    flags = adjusts_logits(params), bool(params.logprobs)
    return row.hidden_index, row.slot, noise_source(*row.draw[:3]), *flags, *settings
