"""A runner that uses only those shapes in which a token gets the same bits as in the reference.

The reference is one prefill step and one size of the sampler, whatever the engine's settings are.
Any other shape is compared with it before its first use. If a bit differs, the shape is dropped,
and its batches are padded to the next one that agrees.

Steps with adapters, steering or hidden states have a reference of their own. A row that uses none
of these must get the same bits from that one as from the plain one.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxinfer.model.decoder import head_of
from jaxinfer.model.weights import Weights
from jaxinfer.runner import step_inputs
from jaxinfer.runner.model_step import StepOutputs, StepState
from jaxinfer.runner.pool_size import PoolSizer
from jaxinfer.runner.probe import DISTINCT_TOKENS, PROBE_STATES, Probe, ProbeStep, probe_length
from jaxinfer.runner.programs import Call
from jaxinfer.runner.runner import Runner
from jaxinfer.runner.slot_table import PendingUpdates, table_with_pages
from jaxinfer.runner.step_inputs import PLAIN, Bucket, Drafts, StepShape, Variant
from jaxinfer.runner.verdicts import Verdicts
from jaxinfer.scheduler.batch import Batch
from jaxinfer.scheduler.pages import PoolName

logger = logging.getLogger(__name__)


class _NotFinite(Exception):
    """The model overflows on the probe, so nothing can be compared."""


class InvariantRunner(Runner):
    """The probe has pages of its own after the scheduler's, so it can run between any two steps."""

    def allocate(self, pages_by_pool: Mapping[PoolName, int], num_states: int = 0) -> None:
        # Past its budget, sparse decode would rightly differ from the probe's dense prefill.
        page_size = self.shapes.page_size
        budget = (self.spec.decode_budget or 0) // page_size * page_size
        length = min(self.shapes.max_length, budget or self.shapes.max_length)
        self._make_probe = partial(Probe, self.spec, length, num_states)
        self._probe = self._make_probe()
        count = self._num_probe_pages
        super().allocate(
            {pool: size + count for pool, size in pages_by_pool.items()},
            num_states + PROBE_STATES,
        )
        sizes = [pages_by_pool[pool] for pool in self.spec.pools]
        self._probe_pages = [range(size, size + count) for size in sizes]
        self._verdicts = Verdicts(self.compiler, f"{self.config.model} {self.config.load_format}")
        self._agrees: dict[StepShape | Variant | int, bool] = {}
        self._step_shapes: dict[Bucket, StepShape] = {}
        # It has one entry while the probe's pages are valid, for the variant that wrote them.
        self._expected_hidden: dict[Variant, np.ndarray] = {}

    @property
    def bytes_without_pool(self) -> int:
        pages = dict.fromkeys(self.spec.pools, self._num_probe_pages)
        sizer = PoolSizer(self.spec, self.shapes, self.mesh.shape)
        return super().bytes_without_pool + sizer.bytes_of(pages) + PROBE_STATES * sizer.state_bytes

    def reference_holds(self) -> bool:
        """Whether a token gets the same bits in every row of the reference. Nothing else can."""
        rows = self.shapes.reference_sampled_rows
        scoring = self.sampler.scoring_call(head_of(self.weights), self.state)
        return rows == 1 or (
            self._step_agrees(self._reference())
            and self._sampler_agrees(rows)
            and self._verdict("scoring", [scoring], self._try_scoring)
        )

    def largest_step_holds(self) -> bool:
        """Whether every batch has a shape that agrees, even one too large for the reference."""
        largest = step_inputs.prefill_bucket(self.shapes, self.shapes.max_tokens)
        if largest.tokens <= self.shapes.reference_tokens:
            return True
        return any(map(self._step_agrees, self._shapes_that_hold(largest)))

    def calls(self) -> Iterator[Call]:
        for variant in self._warm_variants:
            yield self._padding_call(self._reference(variant).bucket, self.state)
        yield self._sampler_call(self.shapes.reference_sampled_rows)
        yield from super().calls()

    def warm_up(self) -> None:
        super().warm_up()
        for size in self.shapes.sampling_buckets:
            self._sampled_rows_for(size)

    def reset(self) -> None:
        super().reset()
        self._expected_hidden = {}

    def set_weights(self, weights: Weights) -> None:
        self._expected_hidden = {}
        super().set_weights(weights)

    @property
    def _num_probe_pages(self) -> int:
        return math.ceil(probe_length(self.shapes.max_length) / self.shapes.page_size)

    def _reference(self, variant: Variant = PLAIN) -> StepShape:
        shapes = self.shapes
        bucket = Bucket(
            "prefill",
            shapes.reference_tokens,
            shapes.reference_rows,
            shapes.max_pages,
            shapes.has_states,
            variant,
        )
        return StepShape(bucket, decodes_apart=False)

    def _run_model(self, bucket: Bucket, batch: Batch, drafts: Drafts | None = None) -> StepOutputs:
        has_extras = bucket.variant != PLAIN
        is_mixed = has_extras and self.extras and self.extras.has_plain_rows(batch)
        if is_mixed and not self._plain_rows_agree(bucket.variant):
            raise RuntimeError(
                "deterministic: on this machine, the base model rounds differently in a step that "
                "has adapters, steering or hidden states; try another dtype, or "
                "deterministic=False"
            )
        return super()._run_model(bucket, batch, drafts)

    def _shape_for(self, bucket: Bucket) -> StepShape:
        # A segment's shape follows from its prompt alone, so there is nothing to compare.
        if bucket.kind == "sparse":
            return StepShape(bucket)
        if bucket not in self._step_shapes:
            reference = self._reference(bucket.variant)
            shapes = list(self._shapes_that_hold(bucket))
            fits_reference = bucket.tokens <= reference.bucket.tokens
            if fits_reference:
                shapes = [own for own in shapes if own.bucket.tokens <= reference.bucket.tokens]
            shape = next(filter(self._step_agrees, shapes), reference)
            # The plain reference was checked at start-up, when the shapes could still be changed.
            is_checked = bucket.variant == PLAIN or self.shapes.only_size == 1
            if shape == reference and not (
                is_checked or (fits_reference and self._step_agrees(shape))
            ):
                raise RuntimeError(
                    "deterministic: on this machine, the results of adapters, steering and hidden "
                    "states depend on the batch; max_num_seqs=1 with a lower "
                    "max_num_batched_tokens, another dtype or deterministic=False may help"
                )
            self._step_shapes[bucket] = shape
        return self._step_shapes[bucket]

    def _sampled_rows_for(self, count: int) -> int:
        reference = self.shapes.reference_sampled_rows
        sizes = (size for size in self.shapes.sampling_buckets if count <= size < reference)
        return next(filter(self._sampler_agrees, sizes), reference)

    def _shapes_that_hold(self, bucket: Bucket) -> Iterator[StepShape]:
        """Those that have room for the bucket's batches, the cheapest first."""
        every = step_inputs.every_bucket(self.shapes, bucket.variant)
        buckets = [larger for larger in every if larger.tokens >= bucket.tokens]
        buckets.sort(key=lambda larger: larger.tokens)
        row_size = bucket.tokens // bucket.rows
        if bucket.kind == "decode" and row_size < self._probe.length:
            for larger in buckets:
                if larger.kind == "decode" and larger.tokens == larger.rows * row_size:
                    yield StepShape(larger)
        for larger in buckets:
            if larger.kind == "prefill":
                yield StepShape(larger)
                yield StepShape(larger, decodes_apart=False)

    def _step_agrees(self, shape: StepShape) -> bool:
        if shape not in self._agrees:
            buckets = shape.bucket, self._reference(shape.bucket.variant).bucket
            calls = [self._padding_call(bucket, self.state) for bucket in buckets]
            probe = partial(self._try_step, shape, shape.bucket.variant)
            self._agrees[shape] = self._verdict(repr(shape), calls, probe)
        return self._agrees[shape]

    def _plain_rows_agree(self, variant: Variant) -> bool:
        if variant not in self._agrees:
            shape = self._reference(variant)
            buckets = shape.bucket, self._reference().bucket
            calls = [self._padding_call(bucket, self.state) for bucket in buckets]
            probe = partial(self._try_step, shape, PLAIN)
            self._agrees[variant] = self._verdict(f"plain rows in {variant}", calls, probe)
        return self._agrees[variant]

    def _sampler_agrees(self, size: int) -> bool:
        if size not in self._agrees:
            calls = [
                self._sampler_call(rows) for rows in (size, self.shapes.reference_sampled_rows)
            ]
            name = f"the sampler's {size} rows"
            self._agrees[size] = self._verdict(name, calls, partial(self._try_sampler, size))
        return self._agrees[size]

    def _verdict(self, name: str, calls: list[Call], run_probe: Callable[[], bool]) -> bool:
        jax.block_until_ready(self.state)  # Then no step's time counts as the probe's
        started = time.monotonic() - self.compiler.seconds
        key = self._verdicts.key(calls, name)
        if (agrees := self._verdicts.get(key)) is None:
            try:
                agrees = run_probe()
                self._verdicts.put(key, agrees)
            except _NotFinite:
                agrees = False
        self.compiler.probe_seconds += time.monotonic() - self.compiler.seconds - started
        if not agrees:
            logger.debug("deterministic: dropped %s, where a token's result changes", name)
        return agrees

    def _try_step(self, shape: StepShape, variant: Variant) -> bool:
        """Compares the shape with the variant's reference. With `PLAIN`, no row uses an extra."""
        reference = self._reference(variant)
        if self.extras and variant != PLAIN:
            self.extras.prepare_probe()
        expected = self._expected_hidden.get(variant)
        # A shape that disagrees leaves other keys in the probe's pages.
        self._expected_hidden = {}
        if expected is None:
            expected = self._compute_finite_probe(reference)

        def agrees(shape: StepShape, step: ProbeStep) -> bool:
            found = self._hidden_states(shape, step, uses_extras=variant != PLAIN)
            return found.tobytes() == expected[step.positions].tobytes()

        for step in self._probe.at_random(shape.bucket):
            sequel = self._probe.after(step)
            if not agrees(shape, step) or (sequel and not agrees(reference, sequel)):
                return False
        self._expected_hidden = {variant: expected}
        return True

    def _compute_finite_probe(self, reference: StepShape) -> np.ndarray:
        uses_extras = reference.bucket.variant != PLAIN
        for attempt in range(len(DISTINCT_TOKENS)):
            self._probe = self._make_probe(attempt)
            steps = self._probe.from_the_start(reference.bucket)
            with suppress(_NotFinite):
                return np.concatenate(
                    [self._hidden_states(reference, step, uses_extras) for step in steps]
                )
        raise _NotFinite

    def _hidden_states(self, shape: StepShape, step: ProbeStep, uses_extras: bool) -> np.ndarray:
        """Each token's final hidden state, and with extras also one layer's."""
        shapes = self.shapes
        num_pools = len(self.spec.pools)
        capacity = step_inputs.update_capacity(shapes, shape.bucket, num_pools)
        no_updates = PendingUpdates(shapes, num_pools).take(capacity)
        inputs = step_inputs.make_inputs(
            step.batch, step.drafts, shapes.draft_tokens, shape, no_updates
        )
        extras = None
        if self.extras and uses_extras:
            extras = self.extras.probe_inputs(shape.bucket, self.weights, step.positions)
        elif self.extras and shape.bucket.variant != PLAIN:
            extras = self.extras.inputs(shape.bucket, self.weights, Batch(), [])
        slot_table = self.state.slot_table
        self.state = self.state._replace(slot_table=table_with_pages(shapes, self._probe_pages))
        outputs = self._run_step(shape.bucket, inputs, extras)
        self.state = self.state._replace(slot_table=slot_table)
        hidden = np.array(self.state.hidden)[: len(step.positions)]
        if uses_extras:
            hidden = np.hstack([hidden, np.asarray(outputs.states)[: len(hidden)]])
        if not np.isfinite(hidden).all():
            raise _NotFinite
        return hidden

    def _try_sampler(self, size: int) -> bool:
        state = self._one_row()
        head = head_of(self.weights)
        reference = self.shapes.reference_sampled_rows
        results = {
            row for rows in {size, reference} for row in self.sampler.probe(head, state, rows)
        }
        return len(results) == 1

    def _try_scoring(self) -> bool:
        """Prompt logprobs have a program of their own, in one size."""
        return len(set(self.sampler.probe_scoring(head_of(self.weights), self._one_row()))) == 1

    def _one_row(self) -> StepState:
        """The state with one random hidden state in every row."""
        row = np.random.default_rng(0).standard_normal(self.spec.hidden_size, np.float32)
        hidden: Any = np.tile(row, (self.shapes.largest_step, 1))
        return self.state._replace(hidden=hidden)

    def _sampler_call(self, size: int) -> Call:
        return self.sampler.probe_call(head_of(self.weights), self.state, size)
