"""What a run does differently for a model that thinks."""

from jaxinfer.config import SamplingParams
from jaxinfer.outputs import CompletionOutput
from jaxinfer.tasks import Prediction

# `for_a_thinking_model` decides these settings, unless the config does.
DECIDED_KEYS = ("max_tokens", "stop_in_reasoning")


def for_a_thinking_model(sampling: SamplingParams) -> SamplingParams:
    """A task's stops and cap are meant for the answer, and would cut a thought short."""
    changes: dict[str, object] = {}
    if "stop_in_reasoning" not in sampling.model_fields_set:
        changes["stop_in_reasoning"] = False
    if sampling.max_tokens and "max_tokens" not in sampling.model_fields_set:
        changes |= {"max_tokens": None, "max_answer_tokens": sampling.max_tokens}
    return sampling.model_copy(update=changes)


def thought_fields(sample: CompletionOutput) -> Prediction:
    if sample.reasoning is None:
        return {}
    return {
        "reasoning": sample.reasoning,
        "reasoning_tokens": sample.num_reasoning_tokens,
        "reasoning_ended": not sample.reasoning_is_open,
    }
