"""`jaxinfer chat`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxinfer.cli.terminal import printable
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.config.base import Settings
from jaxinfer.experiments.config_keys import parse_override, set_key

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELP = "/clear forgets the conversation, Ctrl-C ends an answer, and /exit or Ctrl-D leaves."


class ChatConfig(Settings):
    engine: EngineConfig
    sampling: SamplingParams


def chat(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")] = DEFAULT_MODEL,
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Like engine.dtype=float32 or sampling.top_p=0.9.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The limit for each answer.")] = None,
) -> None:
    """Talk to a model. /clear forgets the conversation; /exit or Ctrl-D leaves."""
    overrides = list(overrides or ())
    if "=" in model and not os.path.exists(model):
        model, overrides = DEFAULT_MODEL, [model, *overrides]
    flags = {"temperature": temperature, "max_tokens": max_tokens}
    values: dict[str, Any] = {
        "engine": {"model": model},
        "sampling": {name: value for name, value in flags.items() if value is not None},
    }
    for override in overrides:
        set_key(values, *parse_override(override))
    config = ChatConfig(**values)
    if config.sampling.n != 1:
        raise ValueError(f"sampling.n is {config.sampling.n}, but a chat shows one answer")
    if config.engine.distributed:
        raise ValueError("a chat reads one terminal, so it cannot be distributed")

    if sys.stdin.isatty():
        print(printable(f"Loading {model}. The first answers wait for compilation.\n{HELP}"))
    from jaxinfer.llm import LLM

    llm = LLM(**config.engine.model_dump())
    if not llm.get_tokenizer().chat_template:
        raise ValueError(f"{model} has no chat template; give one with engine.chat_template=FILE")
    chosen: dict[str, Any] = {"stop_on_repetition": True} | config.sampling.model_dump(
        exclude_unset=True
    )
    params = SamplingParams(**llm.get_default_sampling_params().model_dump() | chosen)
    _converse(llm, params, [{"role": "system", "content": system}] if system else [])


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
    text, ending = "", "interrupted"
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(llm.stream(messages, params)) as deltas,
    ):
        for delta in deltas:
            (output,) = delta.outputs
            print(printable(output.text), end="", flush=True)
            text += output.text
            ending = output.error or output.finish_reason or ending
    print(flush=True)
    if ending != "stop":
        print(f"[ended: {ending}]", file=sys.stderr)
    return text
