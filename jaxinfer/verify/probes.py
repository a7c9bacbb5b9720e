"""Runs the probes through the engine and through the reference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from jaxinfer.config import SamplingParams
from jaxinfer.outputs import Prompt
from jaxinfer.verify.comparison import (
    MIN_SPAN,
    TOLERANCES,
    Comparison,
    Probe,
    first_mismatch,
    first_wrong_greedy_position,
    logprob_errors,
)
from jaxinfer.verify.edges import (
    SHORT_PROMPT_BOUNDS,
    TOKENS_AFTER,
    TOKENS_BEFORE,
    Edges,
    largest_decode_batch,
)
from jaxinfer.verify.reference import Reference, ReferenceOutput, SparseMasks
from jaxinfer.verify.subject import Subject

NUM_LOGPROBS = 5  # At each position, so many of the likeliest tokens are compared.
NUM_LONG_PROMPTS = 4  # So many run together in one batch.
# Rounding can give one short prompt several outputs, and each needs a pass of the reference.
NUM_CACHED_PASSES = 8


class Prober:
    """Sends probes to the engine, and compares each with the reference."""

    def __init__(self, subject: Subject, reference: Reference) -> None:
        self._subject = subject
        self._spec = subject.layout.spec
        self._reference = reference
        self._last_original_rope_pass: tuple[list[int], ReferenceOutput] | None = None

    def check_edges(self, edges: Edges, token_ids: list[int]) -> Iterator[Comparison]:
        """Decodes across each edge and in each decode bucket, with prompts cut from `token_ids`."""
        dense_edges = {
            edge: name
            for edge, name in edges.items()
            if not self._subject.is_sparse(edge + TOKENS_AFTER - 1)
        }
        if dense_edges:
            yield from self._check_dense(dense_edges, token_ids[: max(dense_edges) + TOKENS_AFTER])
        yield from self._check_decode_buckets(token_ids)

        # A sparse mask depends on the prompt's length, so each edge costs a pass of the reference.
        sparse_edges = sorted(edges.keys() - dense_edges)
        for edge in sparse_edges:
            prompt = Prompt(token_ids[: edge - TOKENS_BEFORE])
            params = _greedy(TOKENS_BEFORE + TOKENS_AFTER)
            yield from self.check_request(f"{edge} ({edges[edge]})", prompt, params)
        if sparse_edges:
            prompt = Prompt(token_ids[: max(edges) + TOKENS_AFTER - 1])
            params = _greedy(1, prompt_logprobs=NUM_LOGPROBS)
            yield from self.check_request("every sparse position", prompt, params)

    def check_request(
        self, name: str, prompt: Prompt, params: SamplingParams
    ) -> Iterator[Comparison]:
        """Runs one request alone, and yields a comparison for each of its samples."""
        masks = None
        first_masks = None
        if self._subject.is_sparse(len(prompt.token_ids)):
            with self._subject.traced() as trace:
                (result,) = self._subject.generate([prompt], params)
            masks = trace.masks()
            first_masks = trace.masks(first_pass=True)
        else:
            (result,) = self._subject.generate([prompt], params)

        for output in result.outputs:
            probe = Probe(name, prompt, params, replace(result, outputs=[output]))
            input_ids = probe.input_ids
            expected = self._reference(input_ids, masks)
            comparison = self._compare(probe, input_ids, expected, first_masks)
            if masks and comparison.logprob_errors:
                errors = logprob_errors(probe.result, input_ids, self._reference(input_ids, None))
                comparison.distance_from_dense = float(np.mean(list(errors.values())))
            yield comparison

    def _check_decode_buckets(self, token_ids: list[int]) -> Iterator[Comparison]:
        """Fills each decode bucket of every replica, since each is a separate compiled program.

        Neighbouring rows get different prompts, so that reading a neighbour's pages shows.
        """
        layout = self._subject.layout
        num_replicas = len(layout.meshes)
        pieces = [token_ids[start:end] for start, end in pairwise(SHORT_PROMPT_BOUNDS)]
        short_prompts = [Prompt(piece) for piece in pieces if piece]
        params = _greedy(TOKENS_AFTER)

        @lru_cache(NUM_CACHED_PASSES)
        def cached_reference(input_ids: tuple[int, ...]) -> ReferenceOutput:
            return self._reference(list(input_ids), None)

        max_rows = largest_decode_batch(self._subject)
        for num_rows in sorted({min(size, max_rows) for size in layout.shapes.row_buckets}):
            name = f"a batch of {num_rows}"
            if num_replicas > 1:
                name += " a replica"
            prompts = []
            for row in range(num_rows):  # Requests go to the replicas in turn.
                prompts += [short_prompts[row % len(short_prompts)]] * num_replicas
            for probe in self._run(name, prompts, params):
                expected = cached_reference(tuple(probe.input_ids))
                comparison = self._compare(probe, probe.input_ids, expected)
                yield comparison
                if comparison.failed:  # Each further wrong row would cost a pass of the reference.
                    break

    def _check_dense(self, edges: Edges, token_ids: list[int]) -> Iterator[Comparison]:
        probes, input_ids = self._run_prefixes(edges, token_ids)
        expected = self._reference(input_ids, None)
        tolerance = TOLERANCES[self._spec.dtype].logprob
        for probe in probes:
            comparison = self._compare(probe, input_ids, expected)
            # An output that departs from the shared sequence may leave too few positions to tell a
            # fault from rounding. It then gets a pass of the reference to itself.
            is_in_doubt = (
                not comparison.failed and max(comparison.logprob_errors.values()) > tolerance
            )
            has_departed = probe.input_ids != input_ids[: len(probe.input_ids)]
            if is_in_doubt and has_departed:
                separate_pass = self._reference(probe.input_ids, None)
                comparison = self._compare(probe, probe.input_ids, separate_pass)
            yield comparison

    def _run_prefixes(self, edges: Edges, token_ids: list[int]) -> tuple[list[Probe], list[int]]:
        """Runs the dense probes, and returns them with the reference's input.

        To run the reference only once, all prompts are prefixes of one sequence, and the first
        output across each edge is written into that sequence.
        """
        token_ids = list(token_ids)
        probes: list[Probe] = []

        def run(name: str, lengths: list[int], params: SamplingParams) -> None:
            prompts = [Prompt(token_ids[:length]) for length in lengths]
            probes.extend(self._run(name, prompts, params))

        for edge, name in edges.items():
            start = edge - TOKENS_BEFORE
            run(f"{edge} ({name})", [start], _greedy(TOKENS_BEFORE + TOKENS_AFTER))
            output_ids = probes[-1].result.outputs[0].token_ids
            token_ids[start : start + len(output_ids)] = output_ids
        longest_edges = list(edges)[-NUM_LONG_PROMPTS:]
        run("long prompts together", [edge - 1 for edge in longest_edges], _greedy(TOKENS_AFTER))
        for edge, name in edges.items():
            for length in (edge, edge + 1):
                # A prefix hit would move the prompt into a smaller bucket than the one to check.
                if edge <= self._subject.layout.shapes.max_tokens:
                    self._subject.llm.reset_prefix_cache()
                run(f"{edge} ({name})", [length], _greedy(MIN_SPAN + 1))
        run("every position", [len(token_ids) - 1], _greedy(1, prompt_logprobs=NUM_LOGPROBS))
        return probes, token_ids[:-1]

    def _run(self, name: str, prompts: list[Prompt], params: SamplingParams) -> list[Probe]:
        results = self._subject.generate(prompts, params)
        return [
            Probe(name, prompt, params, result)
            for prompt, result in zip(prompts, results, strict=True)
        ]

    def _compare(
        self,
        probe: Probe,
        input_ids: list[int],
        expected: ReferenceOutput,
        first_masks: SparseMasks | None = None,
    ) -> Comparison:
        """Compares a probe with `expected`, which is the reference's output for `input_ids`."""
        spec = self._spec
        if spec.extends_rope(len(input_ids)) and not spec.extends_rope(len(probe.prompt.token_ids)):
            # Up to the original length, the engine sampled with the original frequencies.
            early = self._with_original_rope(input_ids, first_masks).logits
            expected = replace(expected, logits=np.vstack([early, expected.logits[len(early) :]]))
        errors = logprob_errors(probe.result, input_ids, expected)
        index = first_mismatch(list(errors.values()), TOLERANCES[spec.dtype].logprob, spec)
        return Comparison(
            probe,
            errors,
            first_bad_position=None if index is None else list(errors)[index],
            wrong_greedy_position=first_wrong_greedy_position(probe, self._subject.real_ids),
        )

    def _with_original_rope(
        self, input_ids: list[int], masks: SparseMasks | None
    ) -> ReferenceOutput:
        """Runs the reference on the tokens that come before RoPE's frequencies change."""
        input_ids = input_ids[: self._spec.original_rope_length]
        if masks:
            return self._reference(input_ids, masks)
        # The last dense pass is kept, since most probes are prefixes of one sequence.
        if not self._last_original_rope_pass or self._last_original_rope_pass[0] != input_ids:
            self._last_original_rope_pass = input_ids, self._reference(input_ids, None)
        return self._last_original_rope_pass[1]


def _greedy(max_tokens: int, prompt_logprobs: int | None = None) -> SamplingParams:
    return SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=True,
        logprobs=NUM_LOGPROBS,
        prompt_logprobs=prompt_logprobs,
    )
