"""What the device keeps for each slot: one row of integers, which steps update in place.

A row holds the sequence's sampling settings, whether it has the extended RoPE frequencies, and the
length of its context. For each pool there follow the number of tokens that cuts have dropped, and
the page table. The host sends only the entries that have changed, as places in the flattened table
and their values.
"""

from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxinfer.runner.shapes import StepShapes
from jaxinfer.sampling.settings import (
    NUM_SETTINGS,
    SamplingSettings,
    decode_settings,
    encode_settings,
)
from jaxinfer.scheduler.batch import Batch, Cut

SlotTable = Int[Array, "slots columns"]
# Places, and then values. Padding has places past the table's end.
Updates = Int[np.ndarray | Array, "2 count"]
_ROPE_COLUMN = NUM_SETTINGS
_CONTEXT_COLUMN = _ROPE_COLUMN + 1
HEADER_COLUMNS = _CONTEXT_COLUMN + 1


def table_shape(shapes: StepShapes, num_pools: int) -> tuple[int, int]:
    return shapes.max_sequences, HEADER_COLUMNS + num_pools * (1 + shapes.max_pages)


def first_page_column(shapes: StepShapes, pool: int) -> int:
    """The number of dropped tokens is in the column before it."""
    return HEADER_COLUMNS + pool * (1 + shapes.max_pages) + 1


def table_with_pages(shapes: StepShapes, pages_by_pool: list[range]) -> Any:
    """A table on the host, in which every slot has these pages."""
    table = np.zeros(table_shape(shapes, len(pages_by_pool)), np.int32)
    for pool, pages in enumerate(pages_by_pool):
        table[:, first_page_column(shapes, pool) :][:, : len(pages)] = pages
    return table


def apply_updates(table: SlotTable, updates: Updates) -> SlotTable:
    places, values = updates
    slots, columns = jnp.divmod(places, table.shape[1])
    return table.at[slots, columns].set(values, mode="drop", unique_indices=True)


def read_page_tables(
    table: SlotTable, slots: Int[Array, " rows"], num_pools: int
) -> list[Int[Array, "rows max_pages"]]:
    """Entries past a sequence's end are left from earlier owners, and so are valid page ids."""
    max_pages = (table.shape[1] - HEADER_COLUMNS) // num_pools - 1
    # Each is gathered by itself, since a kernel that takes a slice runs outside the CUDA graph.
    firsts = range(HEADER_COLUMNS + 1, table.shape[1], 1 + max_pages)
    return [table.at[slots, first : first + max_pages].get(mode="clip") for first in firsts]


def read_num_dropped(
    table: SlotTable, slots: Int[Array, " rows"], num_pools: int
) -> list[Int[Array, " rows"]]:
    columns = range(HEADER_COLUMNS, table.shape[1], (table.shape[1] - HEADER_COLUMNS) // num_pools)
    return [table.at[slots, column].get(mode="clip") for column in columns]


def read_context_lengths(table: SlotTable, slots: Int[Array, " rows"]) -> Int[Array, " rows"]:
    """The probe of a deterministic engine has 0."""
    return table.at[slots, _CONTEXT_COLUMN].get(mode="clip")


def read_extended_rope(table: SlotTable, slots: Int[Array, " rows"]) -> Bool[Array, " rows"]:
    return table.at[slots, _ROPE_COLUMN].get(mode="clip") > 0


def read_settings(table: SlotTable, slots: Int[Array, " rows"]) -> SamplingSettings:
    """A slot past the last gets plain greedy sampling."""
    return decode_settings(table[:, :NUM_SETTINGS].at[slots].get(mode="fill", fill_value=0))


class PendingUpdates:
    """The changes that the device has not had. Of two to one entry, the later holds."""

    def __init__(self, shapes: StepShapes, num_pools: int) -> None:
        self._shapes = shapes
        self._num_slots, self._num_columns = table_shape(shapes, num_pools)
        self._values: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._values)

    def add(self, batch: Batch) -> None:
        for new in batch.new_sequences:
            settings = encode_settings(new.params, new.seed, new.sample_index, new.prompt_length)
            header = *settings, int(new.extended_rope), new.params.context_length(new.prompt_length)
            self._values.update(enumerate(header, start=new.slot * self._num_columns))
            for pool, count in enumerate(new.num_dropped if self._shapes.cut_plan else ()):
                self._values[self._table_start(new.slot, pool) - 1] = count
        for slot, pool, first_column, pages in batch.new_pages:
            self._values.update(enumerate(pages, self._table_start(slot, pool) + first_column))

    def add_cuts(self, cuts: list[Cut]) -> None:
        """They hold from the step after theirs."""
        for cut in cuts:
            entries = cut.position - cut.num_kept, *cut.pages
            self._values.update(enumerate(entries, self._table_start(cut.slot, cut.pool) - 1))

    def take(self, capacity: int) -> Updates:
        """Removes as many as fit. The padding's places are distinct, as the scatter is promised."""
        places = list(islice(self._values, capacity))
        table_size = self._num_slots * self._num_columns
        updates = np.zeros((2, capacity), np.int32)
        updates[0] = np.arange(table_size, table_size + capacity)
        updates[:, : len(places)] = places, list(map(self._values.pop, places))
        return updates

    def clear(self) -> None:
        self._values.clear()

    def _table_start(self, slot: int, pool: int) -> int:
        return slot * self._num_columns + first_page_column(self._shapes, pool)
