"""Running probes, and comparing their logprobs with a reference's for the same tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxinfer.config import SamplingParams
from jaxinfer.config.sampling import adjusts_logits
from jaxinfer.model.mlps.experts import has_experts
from jaxinfer.model.spec import ModelSpec
from jaxinfer.outputs import Prompt, RequestOutput
from jaxinfer.verify.edges import AFTER, BEFORE, CROWD_CUTS, RUN, Edges, largest_crowd
from jaxinfer.verify.reference import Expected, Reference
from jaxinfer.verify.subject import SparseMasks, Subject

TOP = 5  # the likeliest tokens, whose logprobs are compared at each position
BATCH = 4
CROWD_ANSWERS = 8  # whose reference is kept; rounding gives a prompt more than one
SHORTEST_RUN = 4
SINGLE_FACTOR = 8


class Tolerance(NamedTuple):
    logprob: float
    layer: float  # relative to the size of its output


TOLERANCES = {
    "float32": Tolerance(0.01, 1e-3),
    "float16": Tolerance(0.05, 0.02),
    "bfloat16": Tolerance(0.3, 0.1),
}


@dataclass
class Outcome:
    name: str
    prompt: Prompt
    params: SamplingParams
    result: RequestOutput
    errors: dict[int, float]  # by the position that the logits come from
    first_bad: int | None
    wrong_choice: int | None  # where greedy sampling first passed over a likelier token
    from_dense: float | None = None  # the mean change in logprobs that sparsity makes

    @property
    def error(self) -> str | None:
        return self.result.outputs[0].error

    @property
    def failed(self) -> bool:
        return (self.first_bad, self.wrong_choice, self.error) != (None, None, None)


@dataclass
class Prober:
    subject: Subject
    reference: Reference
    _short_pass: tuple[list[int], Expected] | None = field(default=None, init=False)

    def across(self, edges: Edges, text: list[int]) -> Iterator[Outcome]:
        is_sparse = self.subject.is_sparse
        dense = {edge: name for edge, name in edges.items() if not is_sparse(edge + AFTER - 1)}
        if dense:
            yield from self._dense(dense, text[: max(dense) + AFTER])
        yield from self._crowds(text)
        # The mask depends on the prompt's length, so each length costs its own reference.
        for edge in sorted(edges.keys() - dense):
            prompt = Prompt(text[: edge - BEFORE])
            yield from self.alone(f"{edge} ({edges[edge]})", prompt, _greedy(BEFORE + AFTER))
        if len(dense) < len(edges):
            prompt = Prompt(text[: max(edges) + AFTER - 1])
            yield from self.alone("every sparse position", prompt, _greedy(1, TOP))

    def alone(self, name: str, prompt: Prompt, params: SamplingParams) -> Iterator[Outcome]:
        """One for each sample."""
        masks = first_masks = None
        if self.subject.is_sparse(len(prompt.token_ids)):
            with self.subject.traced() as trace:
                (whole,) = self.subject.generate([prompt], params)
            masks = trace.masks()
            first_masks = trace.masks(first_pass=True)
        else:
            (whole,) = self.subject.generate([prompt], params)
        for result in (replace(whole, outputs=[output]) for output in whole.outputs):
            tokens = inputs_of(result)
            expected = self.reference(tokens, masks)
            outcome = self._judge(name, prompt, params, result, tokens, expected, first_masks)
            if masks and outcome.errors:
                from_dense = _errors(result, tokens, self.reference(tokens, None))
                outcome.from_dense = float(np.mean(list(from_dense.values())))
            yield outcome

    def _crowds(self, text: list[int]) -> Iterator[Outcome]:
        """Fills each decode bucket of every replica, since each is a program of its own. Neighbours
        get unrelated prompts, as reading a like neighbour's pages would change nothing."""
        shapes, replicas = self.subject.layout.shapes, len(self.subject.layout.meshes)
        kinds = [Prompt(text[start:end]) for start, end in pairwise(CROWD_CUTS) if text[start:end]]
        params = _greedy(AFTER)
        expect = lru_cache(CROWD_ANSWERS)(lambda *tokens: self.reference(list(tokens), None))
        for rows in sorted({min(size, largest_crowd(self.subject)) for size in shapes.row_buckets}):
            name = f"a batch of {rows}" + " a replica" * (replicas > 1)
            # Requests go to the replicas in turn.
            prompts = [kinds[row % len(kinds)] for row in range(rows) for _ in range(replicas)]
            for prompt, result in zip(prompts, self.subject.generate(prompts, params), strict=True):
                tokens = inputs_of(result)
                yield (own := self._judge(name, prompt, params, result, tokens, expect(*tokens)))
                if own.failed:  # each wrong row would cost a pass of the reference
                    break

    def _dense(self, edges: Edges, text: list[int]) -> Iterator[Outcome]:
        """Each edge's first output is written into the text, so that one reference serves all."""
        subject, text = self.subject, list(text)
        runs: list[tuple[str, Prompt, SamplingParams, RequestOutput]] = []

        def run(name: str, lengths: list[int], params: SamplingParams) -> list[int]:
            prompts = [Prompt(text[:length]) for length in lengths]
            results = subject.generate(prompts, params)
            runs.extend((name, own, params, out) for own, out in zip(prompts, results, strict=True))
            return results[0].outputs[0].token_ids

        for edge, name in edges.items():
            output = run(f"{edge} ({name})", [edge - BEFORE], _greedy(BEFORE + AFTER))
            text[edge - BEFORE : edge - BEFORE + len(output)] = output
        run("long prompts together", [edge - 1 for edge in edges][-BATCH:], _greedy(AFTER))
        for edge, name in edges.items():
            for length in (edge, edge + 1):
                if edge <= subject.layout.shapes.max_tokens:  # a hit would change the bucket
                    subject.llm.reset_prefix_cache()
                run(f"{edge} ({name})", [length], _greedy(SHORTEST_RUN + 1))
        run("every position", [len(text) - 1], _greedy(1, prompt_logprobs=TOP))
        expected = self.reference(text[:-1], None)
        tolerance = TOLERANCES[subject.layout.spec.dtype].logprob
        for parts in runs:
            outcome, tokens = self._judge(*parts, text[:-1], expected), inputs_of(parts[-1])
            is_in_doubt = not outcome.failed and max(outcome.errors.values()) > tolerance
            if is_in_doubt and tokens != text[: len(tokens)]:  # it left the text too soon to judge
                outcome = self._judge(*parts, tokens, self.reference(tokens, None))
            yield outcome

    def _judge(
        self,
        name: str,
        prompt: Prompt,
        params: SamplingParams,
        result: RequestOutput,
        tokens: list[int],
        expected: Expected,
        first_masks: SparseMasks | None = None,
    ) -> Outcome:
        spec = self.subject.layout.spec
        if spec.extends_rope(len(tokens)) and not spec.extends_rope(len(prompt.token_ids)):
            # Up to the original length, its output came from the original frequencies.
            short = self._before_rope_extends(tokens, first_masks).logits
            expected = replace(expected, logits=np.vstack([short, expected.logits[len(short) :]]))
        errors = _errors(result, tokens, expected)
        bad = first_excess(list(errors.values()), TOLERANCES[spec.dtype].logprob, spec)
        first_bad = None if bad is None else list(errors)[bad]
        wrong_choice = self._wrong_choice(params, result)
        return Outcome(name, prompt, params, result, errors, first_bad, wrong_choice)

    def _before_rope_extends(self, tokens: list[int], masks: SparseMasks | None) -> Expected:
        """The last dense pass is kept, since most probes are prefixes of one text."""
        tokens = tokens[: self.subject.layout.spec.original_rope_length]
        if masks:
            return self.reference(tokens, masks)
        if not self._short_pass or self._short_pass[0] != tokens:
            self._short_pass = tokens, self.reference(tokens, None)
        return self._short_pass[1]

    def _wrong_choice(self, params: SamplingParams, result: RequestOutput) -> int | None:
        """By the engine's own logprobs, so rounding is no excuse."""
        is_steered = adjusts_logits(params) or params.min_tokens or params.structured_outputs
        if params.temperature or is_steered:
            return None
        (output,), real = result.outputs, self.subject.real_ids
        steps = zip(output.token_ids, output.logprobs or (), strict=True)
        for position, (token, entries) in enumerate(steps, start=len(result.prompt_token_ids) - 1):
            best = max((own.logprob for id_, own in entries.items() if id_ in real), default=0)
            if token not in real or entries[token].logprob < best:
                return position
        return None


def inputs_of(result: RequestOutput) -> list[int]:
    """With the last token, if the step that it went into failed."""
    (output,) = result.outputs
    return result.prompt_token_ids + output.token_ids[: None if output.error else -1]


def first_excess(errors: list[float], tolerance: float, spec: ModelSpec) -> int | None:
    """The index at which errors become more than rounding explains."""
    sizes = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    is_large = sizes > tolerance
    if spec.dtype == "float32":
        return int(is_large.argmax()) if is_large.any() else None
    # A router's near-tie sends a token to another expert, which can change it at will.
    is_bad = np.isinf(sizes) if has_experts(spec) else sizes > SINGLE_FACTOR * tolerance
    if len(sizes) >= SHORTEST_RUN:
        run = min(RUN, len(sizes))
        starts = np.convolve(is_large, np.ones(run), "valid") > run / 2
        is_bad |= is_large & (np.convolve(starts, np.ones(run)) > 0)
    return int(is_bad.argmax()) if is_bad.any() else None


def _errors(result: RequestOutput, tokens: list[int], expected: Expected) -> dict[int, float]:
    """For as long as the output follows `tokens`."""
    (output,), last = result.outputs, len(result.prompt_token_ids) - 1
    reported = dict(enumerate((result.prompt_logprobs or [])[1:]))
    for position, (token, entries) in enumerate(
        zip(output.token_ids, output.logprobs or (), strict=True), start=last
    ):
        reported[position] = entries
        if tokens[position + 1 : position + 2] != [token]:
            break
    errors = {}
    for position, own in reported.items():
        found = [entry.logprob for entry in (own or {}).values()]
        errors[position] = float(np.abs(expected.logprobs(position, list(own or ())) - found).max())
    return errors


def _greedy(max_tokens: int, prompt_logprobs: int | None = None) -> SamplingParams:
    return SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=True,
        logprobs=TOP,
        prompt_logprobs=prompt_logprobs,
    )
