"""Turns a run's predictions into the entries of a listing."""

import pickle
import tempfile
import zlib
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from string import ascii_uppercase

from jaxinfer.experiments.formatting import as_text, number
from jaxinfer.experiments.input_hash import HashedInput
from jaxinfer.experiments.metrics import Metrics
from jaxinfer.experiments.metrics.outcome import flags_of
from jaxinfer.experiments.pages.listing import Entry, Listing, Texts, present, read_entries
from jaxinfer.tasks import Prediction, Task

PROMPT = "Prompt"
WRONG = "wrong"
TAGS = {
    "capped": "capped",
    "looped": "looped",
    "empty": "empty",
    "no_answer": "no answer",
    "unfinished_thought": "unfinished thought",
    "failed": "failed",
    "scorer_failed": "scorer failed",
    "truncated": "truncated",
    "ran_on": "ran on",
}
# These get a filter only in a run that has some. The others get one wherever they can apply.
RARE_FLAGS = ("failed", "scorer_failed", "truncated", "ran_on")


def sample_listing(predictions: Iterable[Prediction], metrics: Metrics) -> Listing:
    filters = [WRONG] if metrics["strict_score"] is not None else []
    for flag, tag in TAGS.items():
        if metrics[flag] or (metrics[flag] == 0 and flag not in RARE_FLAGS):
            filters.append(tag)
    return Listing(map(_entry, predictions), filters)


def with_prompts(
    predictions: Iterable[Prediction], task: Task, input_hash: str
) -> Iterator[Prediction]:
    """Gives a `prompt` from the input to predictions that have none. They must be in its order."""
    prompts = _prompts(task, input_hash)
    for row_id, group in groupby(predictions, lambda prediction: str(prediction["id"])):
        samples = list(group)
        if "prompt" in samples[0]:
            yield from samples
        else:
            prompt = next((text for input_id, text in prompts if input_id == row_id), None)
            yield from (sample | {"prompt": prompt} for sample in samples)


def _prompts(task: Task, input_hash: str) -> Iterator[tuple[str, str]]:
    """Yields each row's id and prompt, or nothing if the input is no longer what was run.

    The hash is known only after the last row, so the prompts wait in a temporary file.
    """
    rows = HashedInput(task)
    count = 0
    with tempfile.TemporaryFile() as spool:
        try:
            for row in rows:
                pickle.dump((str(row.id), task.describe(row)), spool)
                count += 1
        except ValueError:
            return
        if rows.hash == input_hash:
            spool.seek(0)
            yield from (pickle.load(spool) for _ in range(count))


def prompts_in_report(report: Path, ids: Container[str]) -> dict[str, str | None]:
    """Returns these rows' prompts without the input or the task's code, if the report has them."""
    with suppress(OSError, ValueError, TypeError, zlib.error):
        entries = (entry for entry in read_entries(report) if entry.title in ids)
        return {entry.title: dict(entry.folded).get(PROMPT) for entry in entries}
    return {}


def reference_of(prediction: Prediction) -> str | None:
    references = prediction.get("ground_truth")
    if isinstance(references, list):
        return " | ".join(map(as_text, references))
    return None if references is None else as_text(references)


def extracted_of(prediction: Prediction) -> str | None:
    """Returns None if the task extracts nothing."""
    if "extracted" not in prediction:
        return None
    return "(none found)" if prediction["extracted"] is None else as_text(prediction["extracted"])


def folded_texts(prediction: Prediction) -> Texts:
    prompt = prediction.get("prompt")
    columns = prediction.get("groups", {}) | prediction.get("columns", {})
    choices = zip(ascii_uppercase, map(number, prediction.get("choice_logprobs", ())), strict=False)
    return present(
        (PROMPT, as_text(prompt) if prompt else None),
        ("Columns", _labeled_lines(columns.items())),
        ("Log-likelihoods of the choices", _labeled_lines(choices)),
        ("Thought", prediction.get("reasoning")),
    )


def _labeled_lines(values: Iterable[tuple[str, object]]) -> str | None:
    return "\n".join(f"{label}: {as_text(value)}" for label, value in values) or None


def _entry(prediction: Prediction) -> Entry:
    flags = flags_of(prediction)
    tags = [tag for flag, tag in TAGS.items() if flags.get(flag)]
    score = prediction.get("score")
    if score is not None and score < 1 and "token_logprobs" not in prediction:
        tags.insert(0, WRONG)
    shown = [
        present(("Error", prediction.get("error")), ("Scorer", prediction.get("score_error"))),
        present(("Extracted", extracted_of(prediction)), ("Reference", reference_of(prediction))),
        present(("Output", prediction["prediction"])),
    ]
    return Entry(
        title=str(prediction["id"]),
        summary=_summary(prediction),
        tags=tags,
        shown=[texts for texts in shown if texts],
        folded=folded_texts(prediction),
    )


def _summary(prediction: Prediction) -> str:
    facts = [f"sample {prediction['index']}"]
    if prediction.get("score") is not None:
        facts.append(f"score {number(prediction['score'])}")
    facts.append(f"{prediction['finish_reason']} after {len(prediction['token_ids']):,} tokens")
    if "reasoning_tokens" in prediction:
        facts.append(f"{prediction['reasoning_tokens']:,} of them thinking")
    if prediction.get("truncated_tokens"):
        facts.append(f"{prediction['truncated_tokens']:,} prompt tokens cut")
    return ", ".join(facts)
