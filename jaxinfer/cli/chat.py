"""`jaxinfer chat`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from jaxinfer.cli.parser import POSITIONAL, parse
from jaxinfer.cli.terminal import printable
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.config.base import Positive, Settings
from jaxinfer.experiments.config_keys import set_key
from jaxinfer.experiments.overrides import parse_override

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELP = "/clear forgets the conversation, Ctrl-C ends an answer, and /exit or Ctrl-D leaves."


class ChatArguments(Settings):
    """Talk to a model. /clear forgets the conversation; /exit or Ctrl-D leaves."""

    model: Annotated[str, POSITIONAL] = Field(DEFAULT_MODEL, description="a hub name or a folder")
    overrides: Annotated[list[str], POSITIONAL] = Field(
        [], description="like engine.dtype=float32 or sampling.top_p=0.9"
    )
    system: str | None = Field(None, description="the system prompt")
    temperature: float | None = Field(None, description="0 is greedy")
    max_tokens: Positive | None = Field(None, description="the limit for each answer")


class ChatConfig(Settings):
    engine: EngineConfig
    sampling: SamplingParams


def main(arguments: list[str]) -> None:
    args = parse("chat", ChatArguments, arguments)
    config = _chat_config(args)
    model = config.engine.model
    if sys.stdin.isatty():
        print(printable(f"Loading {model}. The first answers wait for compilation.\n{HELP}"))
    from jaxinfer.llm import LLM

    llm = LLM(**config.engine.model_dump())
    if not llm.get_tokenizer().chat_template:
        raise ValueError(f"{model} has no chat template; give one with engine.chat_template=FILE")
    sampling = llm.get_default_sampling_params().model_dump()
    sampling["stop_on_repetition"] = True
    sampling |= config.sampling.model_dump(exclude_unset=True)
    opening = [{"role": "system", "content": args.system}] if args.system else []
    _converse(llm, SamplingParams(**sampling), opening)


def _chat_config(args: ChatArguments) -> ChatConfig:
    model = args.model
    overrides = args.overrides
    # MODEL is optional, so the first word may already be an override.
    if "=" in model and not os.path.exists(model):
        overrides = [model, *overrides]
        model = DEFAULT_MODEL
    values: dict[str, Any] = {
        "engine": {"model": model},
        "sampling": args.model_dump(include={"temperature", "max_tokens"}, exclude_none=True),
    }
    for override in overrides:
        set_key(values, *parse_override(override))
    config = ChatConfig(**values)
    if config.sampling.n != 1:
        raise ValueError(f"sampling.n is {config.sampling.n}, but a chat shows one answer")
    if config.sampling.hidden_states or not config.sampling.detokenize:
        key = "hidden_states" if config.sampling.hidden_states else "detokenize"
        raise ValueError(f"a chat shows text and nothing else, so unset sampling.{key}")
    if config.engine.distributed:
        raise ValueError("a chat reads one terminal, so it cannot be distributed")
    return config


def _converse(llm: "LLM", params: SamplingParams, opening: list[dict[str, str]]) -> None:
    messages = opening
    for line in _lines():
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _answer(llm, asked, params)}]
        except ValueError as error:
            print(printable(f"error: {error}; /clear starts afresh"), file=sys.stderr)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) not in ("/exit", "/quit"):
            if line == "/help":
                print(HELP)
            elif line:
                yield line


def _answer(llm: "LLM", messages: list[dict[str, str]], params: SamplingParams) -> str:
    """Prints the answer as it comes. Ctrl-C ends the answer, not the chat."""
    answer = ""
    is_thinking = False
    ending = "interrupted"
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(llm.stream(messages, params)) as deltas,
    ):
        for delta in deltas:
            (output,) = delta.outputs
            # Every model's thought is shown alike, since some formats' markers are not readable.
            shown = output.reasoning or ""
            if shown and not is_thinking:
                shown = f"<think>\n{shown}"
                is_thinking = True
            if output.answer and is_thinking:
                shown += "\n</think>\n"
                is_thinking = False
            print(printable(shown + output.answer), end="", flush=True)
            answer += output.answer  # A model does not read its past thoughts.
            ending = output.error or output.finish_reason or ending
    print(flush=True)
    if ending != "stop":
        print(f"[ended: {ending}]", file=sys.stderr)
    return answer
