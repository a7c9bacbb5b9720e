"""A call, a tool, and what every way of writing a call's name and arguments must provide."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from jaxinfer.text.lark import Lark

Json = dict[str, Any]
# Outside of JSON, a tool's name ends at white space or at a bracket.
NAME = r"[^\s<>\[\](){}]+"


class Call(NamedTuple):
    name: str
    arguments: Json


class Tool(NamedTuple):
    name: str
    parameters: Json  # A JSON schema.
    is_strict: bool = False


class Inexpressible(Exception):
    """A grammar in this syntax could not hold a call to its tool's schema."""


class Syntax(Protocol):
    """How one call is written, inside the markers of its format."""

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[Call, int]:
        """Returns the call at `start` and where it ends, or raises ValueError."""

    def write(self, call: Call) -> str: ...

    def force(self, tool: Tool, lark: Lark) -> str:
        """Returns a Lark expression for any valid call of the tool, or raises Inexpressible."""


def loosely(literal: str) -> str:
    """Returns a regex for the literal, with any white space or none around its words."""
    return r"\s*".join(["", *map(re.escape, literal.split())])


def expect(pattern: str, text: str, start: int) -> re.Match[str]:
    if match := re.compile(pattern, re.DOTALL).match(text, start):
        return match
    raise ValueError(f"expected {pattern}")


def plain_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise Inexpressible
    return name
