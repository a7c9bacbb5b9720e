"""Building a response's `choices` from one sample's deltas.

An unstreamed answer is built as a single delta, so it cannot differ from a streamed one.
"""

from typing import Protocol

from jaxinfer.engine.background_engine import BackgroundEngine
from jaxinfer.outputs import CompletionOutput, RequestOutput
from jaxinfer.server import logprobs
from jaxinfer.server.hidden_states import HiddenStates
from jaxinfer.server.protocol import ChatRequest, CompletionRequest, Json
from jaxinfer.server.tools import Tools


class Choice(Protocol):
    """The state of one choice in a response."""

    def add(self, result: RequestOutput, sample: CompletionOutput) -> Json | None:
        """Return the JSON for a delta, or None if it has no text yet. The rest then waits."""


class CompletionChoice:
    """A choice of /v1/completions."""

    def __init__(self, llm: BackgroundEngine, request: CompletionRequest) -> None:
        self._request = request
        self._extras: Json | None = None  # fields that only the first chunk carries
        self._states = HiddenStates()
        self._logprobs = None
        if request.logprobs is not None:
            self._logprobs = logprobs.CompletionLogprobs(
                llm, request.logprobs, request.skip_special_tokens
            )

    def add(self, result: RequestOutput, sample: CompletionOutput) -> Json | None:
        text = sample.text
        if self._extras is None:
            self._extras = _prompt_logprobs(self._request, result)
            if self._request.echo:
                text = self._echo(result) + text
        if self._logprobs:
            self._logprobs.add(sample.token_ids, sample.logprobs or [])
        self._states.add(result, sample)
        if not text and not sample.finished():
            return None
        extras = self._extras | self._states.take()
        self._extras = {}
        choice_logprobs = self._logprobs.take() if self._logprobs else None
        return {"text": text, "logprobs": choice_logprobs} | _finish_fields(sample) | extras

    def _echo(self, result: RequestOutput) -> str:
        text = result.prompt or ""
        if self._logprobs:
            self._logprobs.add_prompt(result.prompt_token_ids, result.prompt_logprobs or [], text)
        return text


class ChatChoice:
    """A choice of /v1/chat/completions, with its reasoning and its tool calls."""

    def __init__(
        self, llm: BackgroundEngine, request: ChatRequest, tools: Tools, echoed: str
    ) -> None:
        self._llm = llm
        self._request = request
        self._tools = tools
        self._reader = tools.new_reader() if tools.by_name else None
        self._echoed = echoed
        self._entries: list[Json] = []
        self._states = HiddenStates()
        self._has_started = False

    def add(self, result: RequestOutput, sample: CompletionOutput) -> Json | None:
        request = self._request
        if request.logprobs:
            self._entries += [
                logprobs.chat_entry(self._llm, token, entries, request.top_logprobs)
                for token, entries in zip(sample.token_ids, sample.logprobs or [], strict=True)
            ]
        self._states.add(result, sample)
        reasoning = sample.reasoning if request.include_reasoning else None
        text, calls = self._read_answer(sample)
        if not (text or reasoning or sample.finished()):
            return None

        choice = _finish_fields(sample) | self._states.take()
        if not self._has_started:
            text = self._echoed + text
            self._has_started = True
            choice |= _prompt_logprobs(request, result)
        message: Json = {"content": text} if text else {}
        if not request.stream:
            message = {"role": "assistant", "content": text or (None if calls else "")}
        if reasoning:
            message["reasoning"] = reasoning
        if calls:
            numbered = [{"index": index} | call for index, call in enumerate(calls)]
            message["tool_calls"] = numbered if request.stream else calls
            if sample.finish_reason == "stop":
                choice["finish_reason"] = "tool_calls"
        entries = self._entries
        self._entries = []
        return choice | {
            "delta" if request.stream else "message": message,
            "logprobs": {"content": entries, "refusal": None} if request.logprobs else None,
        }

    def _read_answer(self, sample: CompletionOutput) -> tuple[str, list[Json]]:
        """Return the content that can be sent now, and at the end the calls."""
        if not self._reader:
            return sample.answer, []
        text = self._reader.add(sample.answer)
        if not sample.finished():
            return text, []
        rest, calls = self._reader.finish(follows_thought=sample.reasoning is not None)
        return text + rest, self._tools.describe(calls)


def _finish_fields(sample: CompletionOutput) -> Json:
    return {"finish_reason": sample.finish_reason, "stop_reason": sample.stop_reason}


def _prompt_logprobs(request: ChatRequest | CompletionRequest, result: RequestOutput) -> Json:
    if request.prompt_logprobs is None:
        return {}
    return {"prompt_logprobs": logprobs.by_id(result.prompt_logprobs or [])}
