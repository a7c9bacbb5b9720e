"""The report's "answers" section: looks for loops, missing stop ids and identical samples."""

from collections.abc import Iterator

from jaxinfer.verify.comparison import Comparison, limits_the_choice
from jaxinfer.verify.findings import Finding, Status
from jaxinfer.verify.subject import Subject

SHOWN_CHARACTERS = 120
# Identical samples are no coincidence if the logprob of drawing them is below this.
MIN_COINCIDENCE_LOGPROB = -20


def check_answers(
    subject: Subject, samples: list[Comparison], all_agree: bool
) -> Iterator[Finding]:
    """Checks the samples of one prompt. `all_agree` says that no probe of any prompt failed."""
    for sample in samples:
        yield _check_answer(subject, sample, all_agree)
    if _are_suspiciously_alike(samples):
        name = samples[0].probe.name
        params = samples[0].probe.params
        detail = f"all {len(samples)} samples are the same; "
        is_unfiltered = params.top_p == 1 and params.top_k < 1 and not params.min_p
        if params.temperature >= 1 and is_unfiltered:
            yield Finding("answers", name, "FAILED", f"{detail}the sampler is at fault")
        else:
            yield Finding("answers", name, "warning", f"{detail}loosen the sampling")


def _are_suspiciously_alike(samples: list[Comparison]) -> bool:
    params = samples[0].probe.params
    # Logprobs come before penalties and grammars, so with those they do not give the odds.
    if not params.temperature or limits_the_choice(params):
        return False
    first, *others = (sample.probe.result.outputs[0] for sample in samples)
    are_identical = all(other.token_ids == first.token_ids for other in others)
    return are_identical and len(others) * first.cumulative_logprob < MIN_COINCIDENCE_LOGPROB


def _unexpected_special_ids(subject: Subject, token_ids: list[int]) -> list[int]:
    """The markers of a thought are special tokens in some models, and rightly end no turn."""
    if not (vocabulary := subject.input_processor.vocabulary):
        return []
    form = subject.input_processor.tokenizer.reasoning_format
    return [
        token
        for token in token_ids
        if token in vocabulary.special
        and not (form and form.is_part_of_marker(vocabulary.name_of(token)))
    ]


def _check_answer(subject: Subject, sample: Comparison, all_agree: bool) -> Finding:
    params = sample.probe.params
    (output,) = sample.probe.result.outputs
    text = output.text
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[:SHOWN_CHARACTERS]}..."
    detail = f"{text!r} ({output.finish_reason}, {len(output.token_ids)} tokens)"
    if params.n > 1:
        detail = f"sample {output.index + 1}: {detail}"

    vocabulary = subject.input_processor.vocabulary
    special_ids = _unexpected_special_ids(subject, output.token_ids[:-1])
    status: Status = "ok"
    if vocabulary and special_ids and not params.ignore_eos:
        status = "warning"
        detail += (
            f"; it wrote {vocabulary.name_of(special_ids[0])!r} and went on. If that ends a turn, "
            f"a stop id is missing: pass stop_token_ids=[{special_ids[0]}]"
        )
    elif output.looping:
        status = "warning"
        detail += "; it loops"
        if all_agree:
            detail += ", and the reference agrees, so the model or the prompt is the cause"
        if all_agree and sample.distance_from_dense is not None:
            detail += ", or else what sparse attention leaves out"
    elif output.finish_reason == "length":
        status = "note"
    if output.error:
        status = "FAILED"
    values = {
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "looping": output.looping,
    }
    return Finding("answers", sample.probe.name, status, detail, values)
