"""Calls that are written as in Python, with keyword arguments."""

import ast
import keyword
from collections.abc import Mapping

from jaxinfer.text.lark import Lark, literal
from jaxinfer.text.tool_calls.schemas import Argument, listed_arguments
from jaxinfer.text.tool_calls.syntax import NAME, Call, Inexpressible, Tool, expect, plain_name
from jaxinfer.text.tool_calls.values import end_of_brackets, evaluate, parse_python


class PythonCall:
    """`add(x=1)`"""

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        # The name is read apart, since it may have a dash.
        name = expect(NAME, text, start)
        end = end_of_brackets(text, name.end())
        node = parse_python("f" + text[name.end() : end])
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("not a call with keyword arguments")
        arguments = {item.arg: evaluate(item.value) for item in node.keywords if item.arg}
        if len(arguments) < len(node.keywords):
            raise ValueError("an argument has no name of its own")
        return Call(name[0], arguments), end

    def write(self, call: Call) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
        return f"{call.name}({arguments})"

    def force(self, tool: Tool, lark: Lark) -> str:
        arguments = [
            (_force_argument(argument, tool.is_strict, lark), argument.is_required)
            for argument in listed_arguments(tool)
        ]
        return f'{literal(plain_name(tool.name) + "(")} {lark.in_order(arguments, ", ")} ")"'


def _force_argument(argument: Argument, is_strict: bool, lark: Lark) -> str:
    """A value is forced as JSON, which is nearly Python, and which `evaluate` reads too."""
    name = argument.name
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise Inexpressible
    value = lark.json(argument.schema, is_strict)
    if argument.schema.get("type") == "boolean" and not {"const", "enum"} & argument.schema.keys():
        value = '("True" | "False")'
    return f"{literal(name + '=')} {value}"
