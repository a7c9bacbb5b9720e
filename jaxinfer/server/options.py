"""From a request's fields to the engine's parameters."""

from typing import Any

from jaxinfer.config import BeamSearchParams, SamplingParams
from jaxinfer.config.structured_outputs import StructuredOutputsParams
from jaxinfer.server.protocol import Generation, Json, check_form_size
from jaxinfer.server.tools import Tools

_GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}
_FOR_BEAMS_ONLY = ("length_penalty", "early_stopping")
# Of SamplingParams' fields, those that a search honours or that cannot matter to one.
_FOR_BEAMS_TOO = {
    *("n", "best_of", "seed", "max_tokens", "logprobs"),
    *("ignore_eos", "include_stop_str_in_output"),
}


def sampling_params(request: Generation, defaults: SamplingParams, decided: Json) -> SamplingParams:
    """`decided` has the values that each route spells in its own way."""
    for field in _FOR_BEAMS_ONLY:
        if getattr(request, field) != Generation.model_fields[field].default:
            raise ValueError(f"{field}: it applies only with use_beam_search")
    values = defaults.model_dump(exclude_unset=True) | _given(request, decided)
    values["max_tokens"] = max_tokens(request, defaults, decided)
    return SamplingParams(**values)


def max_tokens(request: Generation, defaults: SamplingParams, decided: Json) -> int | None:
    """The model's default gives way to a request's `min_tokens`. None is the context limit."""
    if decided["max_tokens"]:
        return decided["max_tokens"]
    return defaults.max_tokens if request.min_tokens <= (defaults.max_tokens or 0) else None


def beam_params(request: Generation, decided: Json, longest: int) -> BeamSearchParams:
    neutral: Json = {"temperature": (0, 1), "top_k": (0, -1), "logit_bias": ({},)}
    for field, value in _given(request, decided).items():
        harmless = neutral.get(field, (SamplingParams.model_fields[field].default,))
        if field not in _FOR_BEAMS_TOO and value not in harmless:
            raise ValueError(f"{field}: use_beam_search cannot honour it; leave it out")
    if (top := decided["logprobs"] or 0) > request.samples:
        raise ValueError(f"logprobs: a search keeps only its width, {request.samples}, not {top}")
    return BeamSearchParams(
        beam_width=request.samples,
        max_tokens=max(1, longest),
        ignore_eos=request.ignore_eos,
        length_penalty=request.length_penalty,
        early_stopping=request.early_stopping,
        include_stop_str_in_output=request.include_stop_str_in_output,
    )


def structure(
    request: Generation, tools: Tools | None = None
) -> tuple[str, StructuredOutputsParams | None]:
    """The form that the output must have, and the field that asks for it."""
    forms = _forms(request)
    if len(forms) > 1:
        raise ValueError(f"{' and '.join(forms)} both give the output a form; keep one")
    field, values = next(iter(forms.items()), ("", {}))
    form = _checked(field, values) if forms else None
    if not (tools and tools.functions and (form or tools.are_forced)):
        return field, form
    if form and form.json is None and not form.json_object:
        raise ValueError(f"{field}: only a JSON form can stand beside tools")
    answer = None
    if form and not tools.are_forced:
        answer = {"type": "object"} if form.json is None else form.json
    spacing = form.whitespace_pattern if form else None
    return "tools", _checked("tools", {"json": tools.schema(answer), "whitespace_pattern": spacing})


def _forms(request: Generation) -> dict[str, Json]:
    forms = {
        field: {kind: value}
        for field, kind in _GUIDED.items()
        if (value := getattr(request, field)) is not None
    }
    if request.structured_outputs:
        forms["structured_outputs"] = dict(request.structured_outputs)
    if schema := request.response_format.json_schema:
        forms["response_format"] = {"json": schema.schema_}
    elif request.response_format.type == "json_object":
        forms["response_format"] = {"json_object": True}
    return forms


def _checked(field: str, values: Json) -> StructuredOutputsParams:
    try:
        return StructuredOutputsParams(**check_form_size(values))
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def _given(request: Generation, decided: Json) -> dict[str, Any]:
    fields = request.model_fields_set & SamplingParams.model_fields.keys()
    values = {field: getattr(request, field) for field in sorted(fields)} | decided
    return {field: value for field, value in values.items() if value is not None}
