"""The lines of the report, and those that probes' outcomes make."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from jaxinfer.config.sampling import adjusts_logits
from jaxinfer.verify.numbers import Outcome
from jaxinfer.verify.subject import Subject

SHOWN_CHARACTERS = 120
UNLIKELY = -20  # the logprob of a coincidence that is not believed
Status = Literal["ok", "note", "warning", "FAILED"]


@dataclass(frozen=True)
class Finding:
    section: Literal["set-up", "numbers", "answers", "cause"]
    check: str
    status: Status
    detail: str
    values: dict[str, Any] = field(default_factory=dict)


def on_numbers(outcomes: list[Outcome]) -> Iterator[Finding]:
    by_name = defaultdict(list)
    for outcome in outcomes:
        by_name[outcome.name].append(outcome)
    for name, own in by_name.items():
        errors = [error for outcome in own for error in outcome.errors.values()]
        first = min((o.first_bad for o in own if o.first_bad is not None), default=None)
        values = {"positions": len(errors), "first_bad_position": first}
        parts = [] if first is None else [f"differs from position {first}"]
        if choices := [o.wrong_choice for o in own if o.wrong_choice is not None]:
            parts.append(f"greedy sampling took a wrong token at position {min(choices)}")
        parts += list(filter(None, (outcome.error for outcome in own)))[:1]
        if errors:
            median, largest = float(np.median(errors)), float(np.max(errors))
            parts.append(
                f"{len(errors)} positions: median error {median:.2g}, largest {largest:.2g}"
            )
            values |= {"median_error": median, "largest_error": largest}  # type: ignore[dict-item]
        status: Status = "FAILED" if any(outcome.failed for outcome in own) else "ok"
        yield Finding("numbers", name, status, "; ".join(parts), values)
        if (distance := own[0].from_dense) is not None:
            density = own[0].result.attention_density or 0
            detail = (
                f"that was under its own sparse mask, of density {density:.2f}; dense attention's "
                f"logprobs are {distance:.2g} away on average"
            )
            yield Finding(
                "numbers", name, "note", detail, {"density": density, "from_dense": distance}
            )


def on_drafts(subject: Subject) -> Finding:
    stats = subject.llm.stats()
    values = {"drafted": stats.drafted_tokens, "accepted": stats.accepted_tokens}
    detail = f"{stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens were accepted"
    if not stats.accepted_tokens:
        detail += ", so accepting one is not checked; add a --prompt that the drafts can follow"
    return Finding(
        "numbers", "speculation", "ok" if stats.accepted_tokens else "warning", detail, values
    )


def on_answers(subject: Subject, samples: list[Outcome], all_agree: bool) -> Iterator[Finding]:
    """Of one prompt."""
    yield from (_on_answer(subject, outcome, all_agree) for outcome in samples)
    first, *others = (outcome.result.outputs[0] for outcome in samples)
    params = samples[0].params
    is_steered = adjusts_logits(params) or params.structured_outputs  # logprobs do not show that
    if (
        params.temperature
        and not is_steered
        and len(others) * first.cumulative_logprob < UNLIKELY
        and all(other.token_ids == first.token_ids for other in others)
    ):
        detail = f"all {len(samples)} samples are the same; "
        is_plain = params.temperature >= 1 and params.top_p == 1 and params.top_k < 1
        if is_plain and not params.min_p:
            yield Finding("answers", samples[0].name, "FAILED", f"{detail}the sampler is at fault")
        else:
            yield Finding("answers", samples[0].name, "warning", f"{detail}loosen the sampling")


def _on_answer(subject: Subject, outcome: Outcome, all_agree: bool) -> Finding:
    (output,), vocabulary = outcome.result.outputs, subject.input_processor.vocabulary
    text = output.text[:SHOWN_CHARACTERS] + ("..." if output.text[SHOWN_CHARACTERS:] else "")
    status: Status = "ok"
    detail = f"sample {output.index + 1}: " * (outcome.params.n > 1)
    detail += f"{text!r} ({output.finish_reason}, {len(output.token_ids)} tokens)"
    special = [
        token for token in output.token_ids[:-1] if vocabulary and token in vocabulary.special
    ]
    if vocabulary and special and not outcome.params.ignore_eos:
        status = "warning"
        detail += (
            f"; it wrote {vocabulary.name_of(special[0])!r} and went on. If that ends a turn, a "
            f"stop id is missing: pass stop_token_ids=[{special[0]}]"
        )
    elif output.looping:
        status, detail = "warning", f"{detail}; it loops"
        if all_agree:
            detail += ", and the reference agrees, so the model or the prompt is the cause"
        if all_agree and outcome.from_dense is not None:
            detail += ", or else what sparse attention leaves out"
    elif output.finish_reason == "length":
        status = "note"
    values = {
        key: getattr(output, key) for key in ("text", "token_ids", "finish_reason", "looping")
    }
    return Finding("answers", outcome.name, "FAILED" if output.error else status, detail, values)
