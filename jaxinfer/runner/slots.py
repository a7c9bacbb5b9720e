"""From a plan to a step's arrays. What a slot's last chunk said is kept, for its repeats."""

from itertools import chain

import numpy as np

from jaxinfer.runner.backbone import Bucket, StepInputs
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.scheduler.plan import ON_DEVICE, Chunk


class Slots:
    def __init__(self, shapes: StepShapes, pools: int) -> None:
        self._ends = np.zeros(shapes.max_sequences, np.int32)
        self._page_tables = np.zeros((pools, shapes.max_sequences, shapes.max_pages), np.int32)

    def inputs(self, repeats: list[int], chunks: list[Chunk], bucket: Bucket) -> StepInputs:
        """The repeats' rows come first. Padding rows have slot 0's pages, and read none."""
        count, rows = len(repeats), bucket.rows
        slots = padded(repeats + [chunk.slot for chunk in chunks], rows)
        self._ends[slots[:count]] += 1
        for chunk in chunks:
            self._ends[chunk.slot] = chunk.end
            for table, pages in zip(self._page_tables, chunk.page_tables, strict=True):
                table[chunk.slot, : len(pages)] = pages

        def column(of_repeats: int, of_chunks: list[int], size: int = rows) -> np.ndarray:
            array = np.zeros(size, np.int32)
            array[:count], array[count : count + len(of_chunks)] = of_repeats, of_chunks
            return array

        sizes = column(1, [len(chunk.tokens) for chunk in chunks])
        tokens = list(chain.from_iterable(chunk.tokens for chunk in chunks))
        return StepInputs(
            tokens=column(ON_DEVICE, tokens, bucket.tokens),
            rows=padded(np.repeat(np.arange(rows), sizes), bucket.tokens, filler=rows),
            slots=slots,
            lengths=np.where(sizes > 0, self._ends[slots], 0),
            decoding=(column(True, [chunk.decoding for chunk in chunks]) > 0) & (sizes == 1),
            query_starts=np.cumulative_sum(sizes, dtype=np.int32, include_initial=True),
            page_tables=self._page_tables.take(slots, axis=1),
        )
