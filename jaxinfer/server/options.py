"""Turning a request's fields into the engine's parameters."""

from typing import Any

from jaxinfer.config import BeamSearchParams, SamplingParams
from jaxinfer.config.structured_outputs import StructuredOutputsParams
from jaxinfer.server.protocol import GenerationRequest, Json, check_constraint_size

_GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}
_BEAM_ONLY_FIELDS = ("length_penalty", "early_stopping")
# The fields of SamplingParams that beam search honours, or that cannot matter to it.
_BEAM_COMPATIBLE_FIELDS = {
    *("n", "best_of", "seed", "max_tokens", "logprobs"),
    *("ignore_eos", "include_stop_str_in_output", "stop_in_reasoning"),
}


def sampling_params(
    request: GenerationRequest, defaults: SamplingParams, overrides: Json
) -> SamplingParams:
    """Merge the model's defaults, the request's fields and `overrides`, in that order.

    `overrides` has the values that the chat and completions routes spell differently.
    """
    for field in _BEAM_ONLY_FIELDS:
        if getattr(request, field) != GenerationRequest.model_fields[field].default:
            raise ValueError(f"{field}: it applies only with use_beam_search")
    values = defaults.model_dump(exclude_unset=True) | _explicit_values(request, overrides)
    values["max_tokens"] = max_tokens(request, defaults, overrides)
    return SamplingParams(**values)


def max_tokens(request: GenerationRequest, defaults: SamplingParams, overrides: Json) -> int | None:
    """Return the request's limit, or else the model's default unless `min_tokens` exceeds it.

    None means that the output may run to the end of the context.
    """
    if overrides["max_tokens"]:
        return overrides["max_tokens"]
    return defaults.max_tokens if request.min_tokens <= (defaults.max_tokens or 0) else None


def beam_params(request: GenerationRequest, overrides: Json, max_tokens: int) -> BeamSearchParams:
    """Return the beam search's parameters, and refuse any sampling field that it would ignore."""
    neutral: Json = {"temperature": (0, 1), "top_k": (0, -1), "logit_bias": ({},)}
    for field, value in _explicit_values(request, overrides).items():
        harmless = neutral.get(field, (SamplingParams.model_fields[field].default,))
        if field not in _BEAM_COMPATIBLE_FIELDS and value not in harmless:
            raise ValueError(f"{field}: use_beam_search cannot honour it; leave it out")
    if not 0 <= (top := overrides["logprobs"] or 0) <= request.samples:
        raise ValueError(f"logprobs: a search keeps only its width, {request.samples}, not {top}")
    return BeamSearchParams(
        beam_width=request.samples,
        max_tokens=max(1, max_tokens),
        ignore_eos=request.ignore_eos,
        length_penalty=request.length_penalty,
        early_stopping=request.early_stopping,
        include_stop_str_in_output=request.include_stop_str_in_output,
    )


def output_constraint(request: GenerationRequest) -> tuple[str, StructuredOutputsParams | None]:
    """Return the field that constrains the output, and its structured-output parameters."""
    constraints = _requested_constraints(request)
    if len(constraints) > 1:
        raise ValueError(f"{' and '.join(constraints)} both give the output a form; keep one")
    field, values = next(iter(constraints.items()), ("", {}))
    return field, _validate_constraint(field, values) if constraints else None


def _requested_constraints(request: GenerationRequest) -> dict[str, Json]:
    constraints = {
        field: {kind: value}
        for field, kind in _GUIDED.items()
        if (value := getattr(request, field)) is not None
    }
    if request.structured_outputs:
        constraints["structured_outputs"] = dict(request.structured_outputs)
    if schema := request.response_format.json_schema:
        constraints["response_format"] = {"json": schema.schema_}
    elif request.response_format.type == "json_object":
        constraints["response_format"] = {"json_object": True}
    return constraints


def _validate_constraint(field: str, values: Json) -> StructuredOutputsParams:
    try:
        return StructuredOutputsParams(**check_constraint_size(values))
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def _explicit_values(request: GenerationRequest, overrides: Json) -> dict[str, Any]:
    fields = request.model_fields_set & SamplingParams.model_fields.keys()
    values = {field: getattr(request, field) for field in sorted(fields)} | overrides
    return {field: value for field, value in values.items() if value is not None}
