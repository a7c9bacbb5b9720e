"""Tokenizing a request's prompts, and checking that they fit the context."""

from jaxinfer.engine.background_engine import BackgroundEngine
from jaxinfer.outputs import Prompt
from jaxinfer.server.errors import ApiError, as_bad_request
from jaxinfer.server.protocol import (
    CompletionRequest,
    ConversationRequest,
    DetokenizeRequest,
    Json,
    TokenizeRequest,
)
from jaxinfer.server.settings import MAX_VALUES
from jaxinfer.text.chat_template import check_template_variables
from jaxinfer.utils.errors import InputError


class PromptEncoder:
    """Turns the prompts or the messages of a request into token ids."""

    def __init__(self, llm: BackgroundEngine, max_prompt_tokens: int) -> None:
        self._llm = llm
        self._max_prompt_tokens = max_prompt_tokens

    def encode_completion(self, request: CompletionRequest) -> list[Prompt]:
        """Encode the prompts. The longest goes first, since it is the likeliest to be refused."""
        items = request.prompt
        prompts: dict[int, Prompt] = {}
        total_tokens = 0
        for position in sorted(range(len(items)), key=lambda i: -len(items[i])):
            with as_bad_request("prompt"):
                try:
                    prompt = self._encode_one(items[position], request)
                except ValueError as error:
                    raise InputError(position, len(items), str(error)) from None
                total_tokens += len(prompt.token_ids)
                if total_tokens > self._max_prompt_tokens:
                    raise ValueError(f"together they exceed {self._max_prompt_tokens} tokens")
            self.check_room(prompt, "max_tokens", request.max_tokens)
            self.check_room(prompt, "min_tokens", request.min_tokens)
            prompts[position] = prompt
        return [prompts[position] for position in range(len(items))]

    def _encode_one(self, item: str | list[int], request: CompletionRequest) -> Prompt:
        if isinstance(item, str):
            prompt = self._llm.encode(item, request.add_special_tokens)
        else:
            prompt = Prompt(item, "")
        self._llm.check_prompt(prompt)
        if request.echo and self._llm.vocabulary and not prompt.text:
            return Prompt(prompt.token_ids, self._llm.decode(prompt.token_ids))
        return prompt

    def check_room(self, prompt: Prompt, field: str, num_tokens: int | None) -> None:
        """Refuse the request if `num_tokens` of output, which `field` asks for, cannot fit."""
        length = len(prompt.token_ids)
        room = self._llm.longest_output(prompt)
        if 0 < room < (num_tokens or 0):
            raise ApiError(
                400,
                f"{field}: the maximum context length is {length + room} tokens and the prompt has "
                f"{length}, which leaves {room}, not {num_tokens}",
                field,
                "context_length_exceeded",
            )

    def encode_conversation(self, request: ConversationRequest) -> Prompt:
        with as_bad_request("chat_template_kwargs", ConversationRequest.model_fields):
            check_template_variables("chat_template_kwargs", request.chat_template_kwargs)
        continues = request.continue_final_message
        options = self._effort_variables(request.reasoning_effort) | request.chat_template_kwargs
        options |= {
            "add_generation_prompt": request.add_generation_prompt and not continues,
            "continue_final_message": continues,
            "tools": [tool.model_dump(exclude_unset=True) for tool in request.tools] or None,
        }
        messages = [message.model_dump(exclude_unset=True) for message in request.messages]
        with as_bad_request("messages"):
            return self._llm.encode_chat(messages, options)

    def tokenize(self, request: TokenizeRequest) -> Json:
        if (request.prompt is None) != bool(request.messages):
            raise ApiError(400, "prompt: give either it or messages", "prompt")
        if request.prompt is not None:
            with as_bad_request("prompt"):
                prompt = self._llm.encode(request.prompt, request.add_special_tokens is not False)
        elif request.add_special_tokens:
            field = "add_special_tokens"
            raise ApiError(400, f"{field}: with messages, the chat template writes them", field)
        else:
            prompt = self.encode_conversation(request)
        names = None
        if request.return_token_strs and self._llm.vocabulary:
            names = list(map(self._llm.vocabulary.name_of, prompt.token_ids))
        return {
            "count": len(prompt.token_ids),
            "max_model_len": self._llm.max_length,
            "tokens": prompt.token_ids,
            "token_strs": names,
            "prompt": prompt.text,
        }

    def detokenize(self, request: DetokenizeRequest) -> Json:
        limit = max(MAX_VALUES, self._llm.config.max_model_len or 0)
        with as_bad_request("tokens"):
            if len(request.tokens) > limit:
                raise ValueError(f"there are {len(request.tokens)}, and the limit is {limit}")
            return {"prompt": self._llm.decode(request.tokens)}

    def _effort_variables(self, effort: str | None) -> Json:
        """Templates that can turn thinking off call the switch by one of two names."""
        if effort is None:
            return {}
        thinks = effort != "none"
        if self._llm.vocabulary and (form := self._llm.tokenizer.reasoning_format):
            effort = form.effort(effort)
        return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
