"""Runs a batch's cuts, a layer at a time, so that layers of one shape share a small program."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfer.compression.cut import CutInputs, CutSettings, cut
from jaxinfer.compression.scores import make_key_scorer
from jaxinfer.config.kv_cache import KVCompression
from jaxinfer.model.cache import PAGE_AXES, Fp8Scales, PagedCache
from jaxinfer.model.sharding import sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.model_step import NO_PAGE, StepState
from jaxinfer.runner.programs import Call, Compiler, Program, named
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.runner.slot_table import SlotTable, first_page_column
from jaxinfer.scheduler.batch import Cut
from jaxinfer.scheduler.pages import CompressedPool
from jaxinfer.utils.rounding import cdiv

# A cut's program is for the next power of two of its sequence's pages, from this one on.
FEWEST_PAGES = 16
_NUM_SCALARS = 6


class Cutter:
    def __init__(
        self, compiler: Compiler, spec: ModelSpec, shapes: StepShapes, settings: KVCompression
    ) -> None:
        assert shapes.cut_plan
        self._compiler = compiler
        self._spec = spec
        self._shapes = shapes
        self._settings = settings
        self._scorer = make_key_scorer(settings)
        self._most_kept_pages = cdiv(shapes.cut_plan.most_kept, shapes.page_size)
        self._programs: dict[Any, Program] = {}

    def run(self, state: StepState, cuts: list[Cut]) -> StepState:
        """The slot table must still have the old pages."""
        caches = list(state.caches)
        for order in cuts:
            for layer in self._layers_of(order.pool):
                program, arguments = self._call(caches[layer], state.slot_table, layer, order)
                caches[layer] = replace(program(*arguments), fp8=caches[layer].fp8)
        return state._replace(caches=tuple(caches))

    def calls(self, state: StepState) -> Iterator[Call]:
        """Every program once, the largest first. The arguments hold only padding."""
        page_size = self._shapes.page_size
        lengths = [self._shapes.max_length]
        while self._num_pages(lengths[-1]) > max(FEWEST_PAGES, self._most_kept_pages):
            lengths.append(self._num_pages(lengths[-1]) // 2 * page_size)
        calls = (
            self._call(state.caches[layer], state.slot_table, layer, Cut(0, pool, n, n, 0, []))
            for n in lengths
            for pool, name in enumerate(self._spec.pools)
            if isinstance(name, CompressedPool)
            for layer in self._layers_of(pool)
        )
        return iter(dict(calls).items())

    def _call(self, cache: PagedCache, slot_table: SlotTable, layer: int, order: Cut) -> Call:
        num_pages = self._num_pages(order.length)
        num_new_pages = min(num_pages, self._most_kept_pages)
        filled = order.pages[: cdiv(order.num_kept, self._shapes.page_size)]
        padding = NO_PAGE + np.arange(len(filled), num_new_pages)
        column = first_page_column(self._shapes, order.pool)
        scalars = order.slot, layer, order.position, order.length, order.num_kept, column
        packed = np.array([*scalars, *filled, *padding], np.int32)
        # As an argument, the scales let layers with different ones share a program.
        scales = np.float32(cache.fp8 or Fp8Scales())
        cache = replace(cache, fp8=None)
        return self._program(cache, layer, num_pages), (cache, slot_table, packed, scales)

    def _program(self, cache: PagedCache, layer: int, num_pages: int) -> Program:
        options = self._spec.layers[layer].mixer.options  # type: ignore[attr-defined]
        key = jax.tree.structure(cache), cache.pages.shape, options, num_pages
        if key not in self._programs:
            mesh = self._compiler.mesh
            window = self._settings.window or 0
            sinks = self._settings.sinks or 0
            settings = CutSettings(self._scorer, window, sinks, options, self._spec.dtype, mesh)
            self._programs[key] = self._compiler.program(
                named("cut", _cut, settings, num_pages),
                donate=(0,),
                outputs=sharding(mesh, *PAGE_AXES),
            )
        return self._programs[key]

    def _layers_of(self, pool: int) -> list[int]:
        name = self._spec.pools[pool]
        return [layer for layer, cache in enumerate(self._spec.caches) if cache.pool == name]

    def _num_pages(self, length: int) -> int:
        return max(FEWEST_PAGES, 1 << (cdiv(length, self._shapes.page_size) - 1).bit_length())


def _cut(
    settings: CutSettings,
    num_pages: int,
    cache: PagedCache,
    slot_table: SlotTable,
    packed: Array,
    scales: Array,
) -> PagedCache:
    slot, layer, position, length, num_kept, column = packed[:_NUM_SCALARS]
    # Past the sequence's end this reads other columns, and the pages that they name are masked.
    page_table = slot_table.at[slot, column + jnp.arange(num_pages)].get(mode="clip")
    new_pages = packed[_NUM_SCALARS:]
    inputs = CutInputs(slot, layer, position, length, num_kept, scales, page_table, new_pages)
    return cut(settings, cache, inputs)
