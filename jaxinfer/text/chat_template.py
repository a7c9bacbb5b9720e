"""A user's chat template: Jinja text, a Jinja file, or LMDeploy's JSON form."""

import inspect
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from jaxinfer.config.base import Settings
from jaxinfer.utils.errors import brief
from jaxinfer.utils.text_files import is_template_text, read_text


@dataclass(frozen=True)
class ChatTemplate:
    """A chat template as Jinja text, with what LMDeploy's JSON form adds to it."""

    jinja: str
    stop_words: tuple[str, ...] = ()
    writes_own_bos: bool = True


class _LMDeployTemplate(Settings):
    model_name: str | None = None
    capability: Literal["chat"] | None = None
    system: str | None = None
    meta_instruction: str | None = None
    eosys: str | None = None
    user: str | None = None
    eoh: str | None = None
    assistant: str | None = None
    eoa: str | None = None
    tool: str | None = None
    eotool: str | None = None
    separator: str | None = None
    stop_words: list[str] | None = None


_LMDEPLOY_JINJA = """
{%- set opening = dict(system=form.system, user=form.user, assistant=form.assistant,
                       tool=form.tool) -%}
{%- set closing = dict(system=form.eosys, user=form.eoh, assistant=form.eoa ~ form.separator,
                       tool=form.eotool) -%}
{%- if form.meta_instruction and messages[0].role != 'system' -%}
    {{- form.system ~ form.meta_instruction ~ form.eosys -}}
{%- endif -%}
{%- for message in messages -%}
    {%- if message.role not in opening -%}
        {{- raise_exception('unknown role ' ~ message.role) -}}
    {%- endif -%}
    {{- opening[message.role] ~ message.content ~ closing[message.role] -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- form.assistant -}}{%- endif -%}
"""


def read_chat_template(value: str) -> ChatTemplate:
    """Read a template from `value`, which is either its text or the path of a file."""
    text = value if is_template_text(value) else read_text(Path(value).expanduser())
    start = "".join(text.split())[:2]
    if start in ('{"', "{}"):
        return _from_lmdeploy(text)
    if "{{" not in text and "{%" not in text:
        raise ValueError("chat_template is neither Jinja nor LMDeploy's JSON form")
    return ChatTemplate(text)


def check_template_variables(field: str, names: Iterable[str]) -> None:
    """Refuses names that, as keywords, would steer the renderer or replace the template."""
    if found := _reserved_names().intersection(names):
        raise ValueError(f"{field}.{min(found)}: this is not a variable of the template")


@cache
def _reserved_names() -> frozenset[str]:
    from transformers import PreTrainedTokenizerBase  # It is slow to import.

    arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return frozenset({"messages", "conversations", *arguments} - {"documents"})


def _from_lmdeploy(text: str) -> ChatTemplate:
    try:
        values = json.loads(text)
        if isinstance(values.get("chat_template"), str):  # transformers' chat_template.json
            return ChatTemplate(values["chat_template"])
        if "tokenizer_class" in values:
            raise ValueError("this tokenizer config has no 'chat_template' text")
        form = _LMDeployTemplate(**values)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"chat_template: {error}") from None
    if form.user is None and form.assistant is None:
        raise ValueError("chat_template: LMDeploy's JSON form needs 'user' or 'assistant'")
    # The parts go in as string literals, so that their text is never read as Jinja.
    parts = {name: part or "" for name, part in form.model_dump(exclude={"stop_words"}).items()}
    jinja = f"{{%- set form = {json.dumps(parts, ensure_ascii=False)} -%}}{_LMDEPLOY_JINJA}"
    return ChatTemplate(jinja, tuple(filter(None, form.stop_words or ())), writes_own_bos=False)


def template_and_options(
    chat_template: str | os.PathLike[str] | None,
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    tools: list[dict[str, Any]] | None,
    chat_template_kwargs: Mapping[str, Any] | None,
) -> tuple[str | None, dict[str, Any]]:
    """Turns the arguments of a `chat` call into those of `encode_chat`."""
    if not isinstance(chat_template, str | os.PathLike | None):
        raise ValueError(f"chat_template should be text or a path, not {brief(chat_template)}")
    template = None if chat_template is None else os.fspath(chat_template)
    return template, {
        "add_generation_prompt": add_generation_prompt and not continue_final_message,
        "continue_final_message": continue_final_message,
        "tools": tools,
        **(chat_template_kwargs or {}),
    }
