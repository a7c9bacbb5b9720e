"""Compares the logprobs of one sample with the reference's, allowing for rounding."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxinfer.config import SamplingParams
from jaxinfer.config.sampling import adjusts_logits
from jaxinfer.model.mlps.experts import has_experts
from jaxinfer.model.spec import ModelSpec
from jaxinfer.outputs import Prompt, RequestOutput
from jaxinfer.verify.reference import ReferenceOutput

# Rounding to 16 bits can move a single position far. So a mismatch takes either too large an error
# at most positions of a span, or one error of OUTLIER_FACTOR times the tolerance.
SPAN = 9
MIN_SPAN = 4
OUTLIER_FACTOR = 8


class Tolerance(NamedTuple):
    """The largest errors that rounding explains."""

    logprob: float
    layer: float  # This is relative to the norm of the layer's output.


TOLERANCES = {
    "float32": Tolerance(0.01, 1e-3),
    "float16": Tolerance(0.05, 0.02),
    "bfloat16": Tolerance(0.3, 0.1),
}


@dataclass
class Probe:
    """One sample from the engine, with the request that produced it."""

    name: str  # Probes with the same name share a line of the report.
    prompt: Prompt
    params: SamplingParams
    result: RequestOutput  # It has exactly one output.

    @property
    def input_ids(self) -> list[int]:
        """The tokens that went through the model. The last output did only if its step failed."""
        (output,) = self.result.outputs
        output_ids = output.token_ids if output.error else output.token_ids[:-1]
        return self.result.prompt_token_ids + output_ids


@dataclass
class Comparison:
    """How far a probe is from the reference. A position is that of the token before the logits."""

    probe: Probe
    logprob_errors: dict[int, float]  # The keys are positions.
    first_bad_position: int | None
    wrong_greedy_position: int | None
    distance_from_dense: float | None = None  # Sparse attention moves the logprobs this far.

    @property
    def engine_error(self) -> str | None:
        return self.probe.result.outputs[0].error

    @property
    def failed(self) -> bool:
        faults = self.first_bad_position, self.wrong_greedy_position, self.engine_error
        return any(fault is not None for fault in faults)


def logprob_errors(
    result: RequestOutput, token_ids: list[int], expected: ReferenceOutput
) -> dict[int, float]:
    """Returns the largest error among each position's logprobs.

    `expected` is for `token_ids`, so the errors end where the output departs from those.
    """
    (output,) = result.outputs
    reported = dict(enumerate((result.prompt_logprobs or [])[1:]))
    steps = zip(output.token_ids, output.logprobs or (), strict=True)
    for position, (token_id, entries) in enumerate(steps, start=len(result.prompt_token_ids) - 1):
        reported[position] = entries
        if token_ids[position + 1 : position + 2] != [token_id]:
            break

    errors = {}
    for position, logprobs in reported.items():
        assert logprobs
        found = [entry.logprob for entry in logprobs.values()]
        wanted = expected.logprobs(position, list(logprobs))
        errors[position] = float(np.abs(wanted - found).max())
    return errors


def first_mismatch(errors: list[float], tolerance: float, spec: ModelSpec) -> int | None:
    """Returns the index at which the errors become more than rounding explains."""
    sizes = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    is_large = sizes > tolerance
    if spec.dtype == "float32":
        return _first_true(is_large)
    # A near-tie in a router sends a token to another expert, which can cause any finite error.
    is_bad = np.isinf(sizes) if has_experts(spec) else sizes > OUTLIER_FACTOR * tolerance
    if len(sizes) >= MIN_SPAN:
        span = np.ones(min(SPAN, len(sizes)))
        starts_bad_span = np.convolve(is_large, span, "valid") > len(span) / 2
        is_in_bad_span = np.convolve(starts_bad_span, span) > 0
        is_bad |= is_large & is_in_bad_span
    return _first_true(is_bad)


def first_wrong_greedy_position(probe: Probe, real_ids: set[int]) -> int | None:
    """Returns where greedy sampling first took padding, or passed over a likelier token.

    It goes by the engine's own logprobs, so it needs no tolerance.
    """
    params = probe.params
    if params.temperature or params.min_tokens or limits_the_choice(params):
        return None
    (output,) = probe.result.outputs
    steps = zip(output.token_ids, output.logprobs or (), strict=True)
    first_position = len(probe.result.prompt_token_ids) - 1
    for position, (token_id, entries) in enumerate(steps, start=first_position):
        candidates = [entries[candidate].logprob for candidate in entries.keys() & real_ids]
        if token_id not in real_ids or entries[token_id].logprob < max(candidates, default=0):
            return position
    return None


def limits_the_choice(params: SamplingParams) -> bool:
    """Whether tokens are chosen from other logits than those that the logprobs come from."""
    has_mask = params.structured_outputs or params.allowed_token_ids or params.bad_words
    return bool(has_mask) or adjusts_logits(params)


def _first_true(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None
