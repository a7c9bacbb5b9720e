"""Reading a value that is written as JSON or as Python, since models and templates mix the two."""

import ast
import json
import re
from typing import Any

_DOUBLE_QUOTED = r'"(?:\\.|[^"\\])*+"'
_STRING = "|".join(
    [
        r'"""(?:\\.|[^\\])*?"""',
        r"'''(?:\\.|[^\\])*?'''",
        rf'(?!"""){_DOUBLE_QUOTED}',
        r"(?!''')'(?:\\.|[^'\\])*+'",
    ]
)
# A quote that matches by itself is never closed. Scanning past it would take quadratic time.
_PYTHON_PIECE = re.compile(rf"""(?P<string>r?(?:{_STRING}))|[][(){{}}"']""", re.DOTALL)
_JSON_PIECE = re.compile(rf'{_DOUBLE_QUOTED}|[][{{}}"]', re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_OPENING = ("[", "(", "{")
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
        source = text.strip()
        # Python would also read `1,000` as a pair.
        if source not in ("True", "False", "None") and end_of_brackets(source, 0) < len(source):
            raise
        return evaluate(parse_python(source))


def end_of_brackets(text: str, start: int) -> int:
    end = _closing(_PYTHON_PIECE, text, start) if text.startswith(_OPENING, start) else None
    if end is None:
        raise ValueError("expected a pair of brackets")
    return end


def end_of_json(text: str, start: int) -> int:
    """Returns where the bracket at `start` closes, or else where the text ends."""
    return _closing(_JSON_PIECE, text, start) or len(text)


def _closing(pieces: re.Pattern[str], text: str, start: int) -> int | None:
    depth = 0
    for piece in pieces.finditer(text, start):
        if piece[0] in ('"', "'"):
            break
        depth += (piece[0] in _OPENING) - (piece[0] in ("]", ")", "}"))
        if not depth:
            return piece.end()
    return None


def parse_python(source: str) -> ast.expr:
    """Only parses. Nothing that a model writes is ever run."""
    _refuse_misquoted_strings(source)
    try:
        return ast.parse(source, mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError(str(error)) from None


def _refuse_misquoted_strings(source: str) -> None:
    """Python accepts a string whose backslashes or quotes were left unescaped, and changes it."""
    previous_end = None
    for piece in _PYTHON_PIECE.finditer(source):
        if not (string := piece["string"]):
            continue
        is_adjacent = previous_end is not None and not source[previous_end : piece.start()].strip()
        escapes = set() if string[0] == "r" else set(_ESCAPE.findall(string))
        if is_adjacent or not escapes <= set("\\'\"nrtxuU"):
            raise ValueError("a string is not properly escaped")
        previous_end = piece.end()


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
