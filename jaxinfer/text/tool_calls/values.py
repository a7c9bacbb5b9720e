"""Reading a value that is written as JSON or as Python, since models and templates mix the two."""

import ast
import json
import re
from typing import Any

_STRING_OR_BRACKET = re.compile(
    r'''"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\'|"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[][(){}]''',
    re.DOTALL,
)
_JSON_NAMES = {"true": True, "false": False, "null": None}
# Models often leave a line break in a string unescaped.
_JSON = json.JSONDecoder(strict=False)


def read_bracketed(text: str, start: int) -> tuple[Any, int]:
    """Returns the object or list that opens at `start`, and where it ends."""
    try:
        return _JSON.raw_decode(text, start)
    except ValueError:
        end = end_of_brackets(text, start)
        return evaluate(parse_python(text[start:end])), end


def read_whole(text: str) -> Any:
    try:
        return _JSON.decode(text)
    except ValueError:
        return evaluate(parse_python(text.strip()))


def end_of_brackets(text: str, start: int) -> int:
    if not text.startswith(("[", "(", "{"), start):
        raise ValueError("expected a bracket")
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(text, start):
        depth += (match[0] in "[({") - (match[0] in "])}")
        if not depth:
            return match.end()
    raise ValueError("a bracket is not closed")


def parse_python(source: str) -> ast.expr:
    """Only parses. Nothing that a model writes is ever run."""
    try:
        return ast.parse(source, mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError(str(error)) from None


def evaluate(node: ast.expr) -> Any:
    """Returns the JSON value of a literal, which may also use JSON's three names."""
    match node:
        case ast.Name(id=name) if name in _JSON_NAMES:
            return _JSON_NAMES[name]
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return list(map(evaluate, items))
        case ast.Dict(keys=keys, values=values):
            return {_key(key): evaluate(value) for key, value in zip(keys, values, strict=True)}
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
    raise ValueError("not a literal")


def _key(node: ast.expr | None) -> str:
    key = node and evaluate(node)
    if not isinstance(key, str | int):
        raise ValueError("a key must be text")
    return str(key)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
