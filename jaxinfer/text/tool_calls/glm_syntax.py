"""GLM's calls, in which each key and each value stands between tags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from jaxinfer.text.lark import Lark, literal
from jaxinfer.text.tool_calls.schemas import Argument, listed_arguments
from jaxinfer.text.tool_calls.syntax import NAME, Call, Inexpressible, Tool, expect, plain_name
from jaxinfer.text.tool_calls.unquoted import Text, read_unquoted, text_allowed_by, write_unquoted

_END = "</arg_value>"
_KEY = re.compile(r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>")
# A value may mention the closing tag, so that counts only where another tag of a call follows.
_VALUE = rf"(.*?){_END}(?=\s*(?:<arg_key>|</tool_call>|\Z))"


@dataclass(frozen=True)
class KeysAndValues:
    """`add<arg_key>x</arg_key><arg_value>1</arg_value>`"""

    gap: str  # GLM-4.5 writes a line break after each part, and GLM-4.7 writes nothing.

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        head = expect(NAME, text, start)
        schema = tools[head[0]].parameters if head[0] in tools else {}
        arguments = {}
        position = head.end()
        while key := _KEY.match(text, position):
            value = expect(_VALUE, text, key.end())
            arguments[key[1]] = read_unquoted(value[1], key[1], schema)
            position = value.end()
        # Only the closing tag shows that no argument is missing.
        return Call(head[0], arguments), expect(r"\s*(?=</tool_call>)", text, position).end()

    def write(self, call: Call) -> str:
        arguments = "".join(
            f"{self._opening(name)}{write_unquoted(value)}{_END}{self.gap}"
            for name, value in call.arguments.items()
        )
        return call.name + self.gap + arguments

    def force(self, tool: Tool, lark: Lark) -> str:
        arguments = [
            (self._force_argument(argument, tool.is_strict, lark), argument.is_required)
            for argument in listed_arguments(tool)
        ]
        return f"{literal(plain_name(tool.name) + self.gap)} {lark.in_order(arguments, '')}"

    def _opening(self, name: str) -> str:
        return f"<arg_key>{name}</arg_key>{self.gap}<arg_value>"

    def _force_argument(self, argument: Argument, is_strict: bool, lark: Lark) -> str:
        match text_allowed_by(argument.schema):
            case Text.NONE:
                value = f"{lark.json(argument.schema, is_strict)} {lark.markup(_END)}"
            case Text.ANY:
                value = lark.text_until(_END)
            case list(values):
                choices = " | ".join(literal(write_unquoted(choice)) for choice in values)
                value = f"({choices}) {lark.markup(_END)}"
            case _:
                raise Inexpressible
        opening = lark.markup(self._opening(plain_name(argument.name)))
        return f"{opening} {value} {lark.markup(self.gap)}"
