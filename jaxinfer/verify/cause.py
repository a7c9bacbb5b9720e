"""After a mismatch: where it begins, and what that points to."""

from collections.abc import Generator

import numpy as np

from jaxinfer.config import SamplingParams
from jaxinfer.model.rope import Rope
from jaxinfer.outputs import Prompt
from jaxinfer.verify.edges import Edges
from jaxinfer.verify.findings import Finding
from jaxinfer.verify.numbers import TOLERANCES, Outcome, Prober, first_excess, inputs_of
from jaxinfer.verify.subject import Subject

FREQUENCY_TOLERANCE = 1e-4


def locate(
    prober: Prober, outcome: Outcome, edges: Edges
) -> Generator[Finding, None, Finding | None]:
    """Runs the probe again, and compares each layer's output. It returns a further suspect, which
    stands only if no feature is to blame."""
    subject, spec = prober.subject, prober.subject.layout.spec
    if outcome.first_bad is None and not outcome.error:
        yield _suspect(
            "the sampler: the logprobs agree, and it took a token that is not the likeliest"
        )
        return None
    with subject.traced() as trace:
        if cached := outcome.result.num_cached_tokens:
            subject.generate(
                [Prompt(outcome.prompt.token_ids[: cached + 1])], SamplingParams(max_tokens=1)
            )
        (result,) = subject.generate([outcome.prompt], outcome.params.model_copy(update={"n": 1}))
    tokens = inputs_of(result)
    expected = prober.reference(tokens, trace.masks())
    count = min(len(tokens), len(trace.sketches))
    found, wanted = (
        np.stack([trace.sketches[n] for n in range(count)], 1),
        expected.sketches[:, :count],
    )
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(found - wanted, axis=2) / np.linalg.norm(wanted, axis=2)
    starts = [first_excess(own.tolist(), TOLERANCES[spec.dtype].layer, spec) for own in errors]
    layer = next((number for number, start in enumerate(starts) if start is not None), None)
    position = outcome.first_bad if layer is None else starts[layer]

    where = "no layer's output differs when it runs alone: suspect the head, or batching"
    if layer is not None:
        where = f"the first layer that differs is {layer}, counted from 0"
    if position is not None:
        where = f"the first position is {position}{_landmark(subject, position, edges)}; {where}"
    yield Finding("cause", "where", "FAILED", where, {"position": position, "layer": layer})

    suspect = None
    if not np.isfinite(expected.logits).all():
        suspect = "NaN or inf in the reference too, so the checkpoint's weights are at fault"
    elif not np.isfinite(found).all() or "non-finite" in (outcome.error or ""):
        advice = "; float16 overflows easily, so try bfloat16" if spec.dtype == "float16" else ""
        suspect = f"NaN or inf in the engine alone{advice}"
    elif expected.frequencies and not all(
        any(_same(rope, theirs) for theirs in expected.frequencies) for rope in spec.ropes
    ):
        suspect = (
            "RoPE: the frequencies differ from transformers', so its base or scaling is misread"
        )
    if suspect:
        yield _suspect(suspect)
    elif layer is not None and position == 0:
        suspect = f"the weights of layer {layer}, since a lone token attends only itself"
        if subject.checkpoint.quantization:
            suspect += "; they are quantized, so look at their zero points, scales and order"
        return _suspect(suspect)
    return None


def _suspect(detail: str) -> Finding:
    return Finding("cause", "suspect", "FAILED", detail)


def _landmark(subject: Subject, position: int, edges: Edges) -> str:
    page_size = subject.layout.shapes.page_size
    names = [f"the edge: {edges[position]}"] if position in edges else []
    if position and position % page_size == 0:
        names.append(f"the start of entry {position // page_size} of the page table")
    return f" ({'; '.join(names)})" if names else ""


def _same(rope: Rope, theirs: np.ndarray) -> bool:
    return any(
        len(ours) == len(theirs) and np.allclose(ours, theirs, FREQUENCY_TOLERANCE, 0)
        for ours in (rope.frequencies, rope.extended_frequencies or ())
    )
