"""Finds the position and the layer at which a mismatch begins, and names a likely cause."""

from collections.abc import Generator

import numpy as np

from jaxinfer.config import SamplingParams
from jaxinfer.model.rope import Rope
from jaxinfer.model.spec import ModelSpec
from jaxinfer.outputs import Prompt
from jaxinfer.verify.comparison import TOLERANCES, Comparison, Probe, first_mismatch
from jaxinfer.verify.edges import Edges
from jaxinfer.verify.findings import Finding
from jaxinfer.verify.reference import Reference, ReferenceOutput
from jaxinfer.verify.subject import Subject

FREQUENCY_TOLERANCE = 1e-4


def locate_mismatch(
    subject: Subject, reference: Reference, failure: Comparison, edges: Edges
) -> Generator[Finding, None, Finding | None]:
    """Runs a failed probe again, and compares each layer's output with the reference's.

    It may return one more suspect, to be reported only if turning features off does not help.
    """
    spec = subject.layout.spec
    if failure.first_bad_position is None and not failure.engine_error:
        yield _suspect(
            "the sampler: the logprobs agree, and it took a token that is not the likeliest"
        )
        return None

    sketches, expected = _run_traced(subject, reference, failure.probe)
    layer, position = _first_differing_layer(spec, sketches, expected)
    where = f"the first layer that differs is {layer}, counted from 0"
    if layer is None:
        position = failure.first_bad_position
        where = "no layer's output differs when it runs alone: suspect the head, or batching"
    if position is not None:
        where = f"the first position is {position}{_landmarks(subject, position, edges)}; {where}"
    yield Finding("cause", "where", "FAILED", where, {"position": position, "layer": layer})

    if not np.isfinite(expected.logits).all():
        yield _suspect("NaN or inf in the reference too, so the checkpoint's weights are at fault")
    elif not np.isfinite(sketches).all() or "non-finite" in (failure.engine_error or ""):
        advice = "; float16 overflows easily, so try bfloat16" if spec.dtype == "float16" else ""
        yield _suspect(f"NaN or inf in the engine alone{advice}")
    elif expected.rope_frequencies and not all(_rope_agrees(rope, expected) for rope in spec.ropes):
        yield _suspect(
            "RoPE: the frequencies differ from transformers', so its base or scaling is misread"
        )
    elif layer is not None and position == 0:
        detail = f"the weights of layer {layer}, since a lone token attends only itself"
        if subject.checkpoint.quantization:
            detail += "; they are quantized, so look at their zero points, scales and order"
        return _suspect(detail)
    return None


def _run_traced(
    subject: Subject, reference: Reference, probe: Probe
) -> tuple[np.ndarray, ReferenceOutput]:
    """Returns the engine's sketches, as [layers, tokens, size], and the reference's output."""
    with subject.traced() as trace:
        # The probe gets the same prefix hit as before, in case the prefix cache is at fault.
        if num_cached_tokens := probe.result.num_cached_tokens:
            prefix = Prompt(probe.prompt.token_ids[: num_cached_tokens + 1])
            subject.generate([prefix], SamplingParams(max_tokens=1))
        params = probe.params.model_copy(update={"n": 1})
        (result,) = subject.generate([probe.prompt], params)
    input_ids = Probe(probe.name, probe.prompt, params, result).input_ids
    num_tokens = min(len(input_ids), len(trace.sketches))
    sketches = np.stack([trace.sketches[position] for position in range(num_tokens)], axis=1)
    return sketches, reference(input_ids, trace.masks())


def _first_differing_layer(
    spec: ModelSpec, sketches: np.ndarray, expected: ReferenceOutput
) -> tuple[int | None, int | None]:
    """Returns the layer and its first bad position, or two Nones if all layers agree."""
    wanted = expected.sketches[:, : sketches.shape[1]]
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(sketches - wanted, axis=2) / np.linalg.norm(wanted, axis=2)
    for layer, layer_errors in enumerate(errors):
        position = first_mismatch(layer_errors.tolist(), TOLERANCES[spec.dtype].layer, spec)
        if position is not None:
            return layer, position
    return None, None


def _suspect(detail: str) -> Finding:
    return Finding("cause", "suspect", "FAILED", detail)


def _landmarks(subject: Subject, position: int, edges: Edges) -> str:
    """Says in parentheses what is special about a position, if anything is."""
    page_size = subject.layout.shapes.page_size
    names = [f"the edge: {edges[position]}"] if position in edges else []
    if position and position % page_size == 0:
        names.append(f"the start of entry {position // page_size} of the page table")
    return f" ({'; '.join(names)})" if names else ""


def _rope_agrees(rope: Rope, expected: ReferenceOutput) -> bool:
    """Whether the reference has either the original or the extended frequencies of `rope`."""
    return any(
        len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=FREQUENCY_TOLERANCE, atol=0)
        for ours in (rope.frequencies, rope.extended_frequencies or ())
        for theirs in expected.rope_frequencies
    )
