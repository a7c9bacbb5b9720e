"""Small chat templates, one for each way in which real ones write tool calls."""

_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_OBJECT = '{"name": "{{ c.function.name }}", "arguments": ' + _ARGUMENTS + "}"
_PYTHON = (
    "{{ c.function.name }}({% for k, v in c.function.arguments.items() %}"
    "{{ k }}={{ '%r' | format(v) if v is string else v }}"
    "{{ ', ' if not loop.last }}{% endfor %})"
)


def template(call, begin="", separator="", end="", teaches=""):
    return (
        "{% if tools %}" + teaches + "{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}"
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + begin + "{% for c in m.tool_calls %}" + call
        + "{% if not loop.last %}" + "{{ " + repr(separator) + " }}{% endif %}{% endfor %}" + end
        + "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
    )  # fmt: skip


def _deepseek(marker):
    return f"<\uff5c{marker.replace(' ', '▁')}\uff5c>"


def _glm(gap):
    call = (
        "<tool_call>{{ c.function.name }}~{% for k, v in c.function.arguments.items() %}"
        "<arg_key>{{ k }}</arg_key>~<arg_value>{{ v if v is string else v | tojson }}</arg_value>~"
        "{% endfor %}</tool_call>"
    )
    tags = [f"<{end}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for end in ("", "/")]
    return template(call.replace("~", "{{ " + repr(gap) + " }}"), separator=gap), tags


# Given the arguments as text, it puts them inside a second pair of braces.
_GEMMA = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | lower if v is boolean else v }}{% endif %}{% endmacro %}"
) + template(
    "{% set a = c.function.arguments %}<|tool_call>call:{{ c.function.name }}"
    "{{ value(a) if a is mapping else '{' + a + '}' }}<tool_call|>"
)
HERMES = template(f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n")
# Each comes with the special tokens of its model.
TEMPLATES = {
    "hermes": (HERMES, ["<tool_call>", "</tool_call>"]),
    "llama 3": (
        template(
            "{{ raise_exception('one call') if loop.length > 1 }}"
            + _OBJECT.replace('"arguments"', '"parameters"')
        ),
        ["<|python_tag|>"],
    ),
    "mistral list": (
        template(_OBJECT[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS] [", ", ", "]"),
        ["[TOOL_CALLS]"],
    ),
    "mistral with ids": (
        template("[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]" + _ARGUMENTS),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    ),
    "mistral args": (
        template("[TOOL_CALLS]{{ c.function.name }}[ARGS]" + _ARGUMENTS),
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
    "qwen xml": (
        template(
            "<tool_call>\n<function={{ c.function.name }}>\n"
            "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n"
            "</parameter>\n{% endfor %}</function>\n</tool_call>",
            separator="\n",
        ),
        ["<tool_call>", "</tool_call>"],
    ),
    # It teaches a marker that it does not write, and prints a mapping as Python does.
    "phi-4-mini": (
        template(
            _OBJECT.replace(" | tojson", ""), separator=",", teaches="Reply with functools[...]. "
        ),
        [],
    ),
    "python": (template(_PYTHON, "[", ", ", "]"), []),
    "olmo 3": (
        template(_PYTHON, "<function_calls>", "\n", "</function_calls>"),
        ["<function_calls>", "</function_calls>"],
    ),
    # It fails unless the arguments are text.
    "deepseek": (
        template(
            f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}"
            "{{ c.function.name + '\n```json\n' + c.function.arguments + '\n```' }}"
            + _deepseek("tool call end"),
            _deepseek("tool calls begin"),
            "\n",
            _deepseek("tool calls end"),
        ),
        [_deepseek(x) for x in ("tool calls begin", "tool call begin", "tool sep")],
    ),
    "deepseek v3.1": (
        template(
            _deepseek("tool call begin")
            + "{{ c.function.name }}"
            + _deepseek("tool sep")
            + _ARGUMENTS
            + _deepseek("tool call end"),
            _deepseek("tool calls begin"),
            end=_deepseek("tool calls end"),
        ),
        [_deepseek(x) for x in ("tool calls begin", "tool call begin", "tool sep")],
    ),
    "glm 4.5": _glm("\n"),
    "glm 4.7": _glm(""),
    "gemma 4": (_GEMMA, ["<|tool_call>", "<tool_call|>", '<|"|>']),
}
UNKNOWN = template("<|action|>" + _OBJECT)
