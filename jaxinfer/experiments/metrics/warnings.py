"""Says in words why a run's score may mislead."""

from collections.abc import Iterator
from typing import Any

from jaxinfer.experiments.metrics.summary import Metrics
from jaxinfer.utils.errors import brief

# A run warns when fewer of its samples stopped, or more of them looped or gave no answer.
MIN_STOPPED = 0.9
MAX_LOOPED = 0.05
MAX_NO_ANSWER = 0.05
MESSAGE_CHARACTERS = 200


def warnings_about(metrics: Metrics) -> list[str]:
    return [*_about_outputs(metrics), *_about_scoring(metrics)]


def _about_outputs(metrics: Metrics) -> Iterator[str]:
    if metrics["unfinished_thought"]:
        yield (
            f"{_count(metrics, 'unfinished_thought', among='thoughts')} never ended, and left no "
            "answer to score; raise sampling.max_tokens, or set sampling.thinking_token_budget"
        )
    if metrics["stopped"] is not None and metrics["stopped"] < MIN_STOPPED:
        yield (
            f"{_count(metrics, 'stopped')} stopped by themselves; "
            f"{_count(metrics, 'capped')} hit the cap"
        )
        if metrics["ran_on"]:
            yield (
                f"{_count(metrics, 'ran_on')} scored and then ran on; counted as wrong, they make "
                f"the score {metrics['strict_score']:.3f}, not {metrics['score']:.3f}"
            )
    if (metrics["looped"] or 0) > MAX_LOOPED:
        yield f"{_count(metrics, 'looped')} ended in a loop"
    if metrics["empty"]:
        yield f"{_count(metrics, 'empty')} are empty: they have no visible text"
    if metrics["failed"]:
        yield f"{_count(metrics, 'failed')} failed"
    if metrics["truncated"]:
        yield (
            f"{_count(metrics, 'truncated')} lost the middle of their prompt, "
            f"{metrics['truncated_tokens']:,} tokens in all, and the evidence may have been there"
        )


def _about_scoring(metrics: Metrics) -> Iterator[str]:
    if (metrics["no_answer"] or 0) > MAX_NO_ANSWER:
        yield (
            f"no answer was found in {metrics['no_answer']:.0%} of the outputs; check that the "
            "prompt asks for the form that task.extract looks for"
        )
    if metrics["scorer_failed"]:
        first = metrics["score_errors"][0]
        lowest, highest = metrics["score_bounds"]
        yield (
            f"the scorer failed on {_count(metrics, 'scorer_failed')}, which the score leaves out; "
            f"with them, it would be from {lowest:.3f} to {highest:.3f}. The first is row "
            f"{brief(first['id'])}: {_one_line(first['score_error'])}"
        )
    with_reference = metrics["scored"] + round((metrics["scorer_failed"] or 0) * metrics["samples"])
    if 0 < with_reference < metrics["samples"]:
        yield f"only {with_reference} of {metrics['samples']} samples have a reference"


def _count(metrics: Metrics, share: str, among: str = "samples") -> str:
    return f"{round(metrics[share] * metrics[among])} of {metrics[among]} {among}"


def _one_line(message: str) -> str:
    """A scorer's message may quote a whole output, with control codes that a terminal obeys."""
    return "".join(char if char.isprintable() else " " for char in message[:MESSAGE_CHARACTERS])


def idle_cache_methods(config: dict[str, Any], metrics: Metrics) -> list[str]:
    """A method that changed nothing would pass for one that costs no accuracy."""
    engine = config["engine"]
    name = next((key for key in ("kv_compression", "sparse_decode") if engine.get(key)), None)
    if not name:
        return []
    if config["task"]["name"] == "multiple_choice":
        return [f"{name} affects only the tokens of a choice that follow its first"]
    if "perplexity" in metrics and not (config["sampling"] or {}).get("context_tokens"):
        return [
            f"{name} changed no score, since it begins after the prompt; set "
            "sampling.context_tokens, and compare the positions after that"
        ]
    # The other methods also act on an output that outgrows their budget.
    acts_once = not (engine.get("sparse_decode") or engine[name].get("every"))
    if acts_once and metrics.get("kv_share_read") == 1:
        return [f"{name} skipped nothing, since its budget covers the prompts"]
    return []
