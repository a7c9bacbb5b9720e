"""A sample's pieces as a choice. An unstreamed answer is one piece, so the two cannot differ."""

from typing import Protocol

from jaxinfer.async_llm import AsyncLLM
from jaxinfer.outputs import CompletionOutput, RequestOutput
from jaxinfer.server import logprobs
from jaxinfer.server.protocol import ChatRequest, CompletionRequest, Json
from jaxinfer.server.tools import CallReader


class Choice(Protocol):
    def add(self, result: RequestOutput, sample: CompletionOutput) -> Json | None:
        """None until there is text to send. Logprobs wait with it."""


class CompletionChoice:
    def __init__(self, llm: AsyncLLM, request: CompletionRequest) -> None:
        self._request = request
        self._extras: Json | None = None  # for the first piece
        self._columns = None
        if request.logprobs is not None:
            self._columns = logprobs.Columns(llm, request.logprobs, request.skip_special_tokens)

    def add(self, result: RequestOutput, sample: CompletionOutput) -> Json | None:
        text = sample.text
        if self._extras is None:
            self._extras = _prompt_logprobs(self._request, result)
            if self._request.echo:
                text = self._echo(result) + text
        if self._columns:
            self._columns.add(sample.token_ids, sample.logprobs or [])
        if not text and not sample.finished():
            return None
        extras, self._extras = self._extras, {}
        columns = self._columns.take() if self._columns else None
        return {"text": text, "logprobs": columns} | _ending(sample) | extras

    def _echo(self, result: RequestOutput) -> str:
        text = result.prompt or ""
        if self._columns:
            self._columns.add_prompt(result.prompt_token_ids, result.prompt_logprobs or [], text)
        return text


class ChatChoice:
    def __init__(
        self, llm: AsyncLLM, request: ChatRequest, calls: CallReader | None, echoed: str
    ) -> None:
        self._llm, self._request, self._calls, self._echoed = llm, request, calls, echoed
        self._entries: list[Json] = []
        self._has_begun = False

    def add(self, result: RequestOutput, sample: CompletionOutput) -> Json | None:
        request = self._request
        calls: list[Json] = []
        if request.logprobs:
            self._entries += [
                logprobs.chat_entry(self._llm, token, entries, request.top_logprobs)
                for token, entries in zip(sample.token_ids, sample.logprobs or [], strict=True)
            ]
        text = self._calls.add(sample.text) if self._calls else sample.text
        if not text and not sample.finished():
            return None
        if self._calls and sample.finished():
            rest, calls = self._calls.finish()
            text += rest

        choice = _ending(sample)
        if not self._has_begun:
            text, self._has_begun = self._echoed + text, True
            choice |= _prompt_logprobs(request, result)
        message: Json = {"content": text} if text else {}
        if not request.stream:
            message = {"role": "assistant", "content": text or (None if calls else "")}
        if calls:
            numbered = [{"index": number} | call for number, call in enumerate(calls)]
            message["tool_calls"] = numbered if request.stream else calls
            if sample.finish_reason == "stop":
                choice["finish_reason"] = "tool_calls"
        entries, self._entries = self._entries, []
        return choice | {
            "delta" if request.stream else "message": message,
            "logprobs": {"content": entries, "refusal": None} if request.logprobs else None,
        }


def _ending(sample: CompletionOutput) -> Json:
    return {"finish_reason": sample.finish_reason, "stop_reason": sample.stop_reason}


def _prompt_logprobs(request: ChatRequest | CompletionRequest, result: RequestOutput) -> Json:
    if request.prompt_logprobs is None:
        return {}
    return {"prompt_logprobs": logprobs.by_id(result.prompt_logprobs or [])}
