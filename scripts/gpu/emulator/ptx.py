"""Parses a kernel's PTX into instructions, with its scopes and labels resolved."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from scripts.gpu.emulator.errors import Unsupported

SINK = "_"

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<brace>[{}])
      | \.loc\s(?P<location>[^\n]*)
      | (?P<label>[\w$]+):(?!:)
      | (?P<statement>[^;]+);
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_PARAMETER = re.compile(r"\.param .*?\.[bsuf](\d+) .*?([\w$]+)(?:\[(\d+)\])?,?$", re.MULTILINE)


class Register(NamedTuple):
    name: str
    bits: int  # 1 for a predicate
    negated: bool = False


class Address(NamedTuple):
    base: "Operand"
    offset: int
    coordinates: list["Operand"]  # of a tensor copy


# A string is a literal, a symbol or a label. A list is a vector in braces, or the pair `a|b`.
Operand = Register | Address | str | list["Operand"]


class Instruction(NamedTuple):
    guard: Register | None
    opcode: str
    modifiers: list[str]
    operands: list[Operand]
    text: str
    source: str  # the Python file and line that it came from

    def __str__(self) -> str:
        text = self.text if len(self.text) < 200 else f"{self.text[:120]} ... {self.text[-60:]}"
        return f"`{text}`" + (f" ({self.source})" if self.source else "")


class Kernel(NamedTuple):
    target: str
    parameter_bytes: dict[str, int]  # by name, in order
    instructions: list[Instruction]
    labels: dict[str, int]


class _Scope:
    """The registers and labels inside a pair of braces. Inline assembly reuses their names."""

    def __init__(self, parent: "_Scope | None", number: int) -> None:
        self.parent = parent
        self.suffix = f"#{number}" if parent else ""
        self.register_bits: dict[str, int] = {}
        self.labels: set[str] = set()

    def declare_registers(self, statement: str) -> None:
        match = re.fullmatch(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", statement, re.DOTALL)
        if not match:
            raise Unsupported(f"the declaration `{statement}`")
        bits = int(match[1] or 1) * (2 if match[2] else 1)
        for declared in split_commas(match[3]):
            prefix, _, count = declared.rstrip(">").partition("<")
            names = [f"{prefix}{number}" for number in range(int(count))] if count else [prefix]
            self.register_bits.update(dict.fromkeys(names, bits))

    def resolve(self, name: str) -> Register | str:
        bare = name.removeprefix("!")
        if bare in self.register_bits:
            return Register(bare + self.suffix, self.register_bits[bare], negated=bare != name)
        if name in self.labels:
            return name + self.suffix
        if self.parent:
            return self.parent.resolve(name)
        return name


def parse_kernel(listing: str) -> Kernel:
    """Parse any text that holds one PTX module with one entry."""
    listing = re.sub(r"//.*", "", listing)
    entry = listing.index(".entry ")
    opening = listing.index("{", entry)
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', listing))

    labels: dict[str, int] = {}
    statements: list[tuple[str, _Scope, str]] = []
    scope = _Scope(None, 0)
    source = ""
    for kind, text, position in _body_tokens(listing, opening + 1):
        if text == "{":
            scope = _Scope(scope, position)
        elif text == "}":
            scope = scope.parent or scope
        elif kind == "location":
            file, line, *_ = text.split()
            source = f"{files[file]}:{line}" if line != "0" and file in files else source
        elif kind == "label":
            scope.labels.add(text)
            labels[text + scope.suffix] = len(statements)
        elif text.startswith(".reg"):
            scope.declare_registers(text)
        elif not text.startswith("."):
            statements.append((text, scope, source))
        elif not text.startswith(".pragma") and "dynamic_shmem" not in text:
            raise Unsupported(f"the declaration `{text}`")

    return Kernel(
        target=re.findall(r"\.target\s+(\w+)", listing)[0],
        parameter_bytes={
            name: int(bits) // 8 * int(count or 1)
            for bits, name, count in _PARAMETER.findall(listing[entry:opening])
        },
        instructions=[_parse_instruction(*statement) for statement in statements],
        labels=labels,
    )


def split_commas(text: str) -> list[str]:
    """Splits at the commas that no bracket encloses."""
    parts = []
    depth = 0
    start = 0
    for match in re.finditer(r"[][{}(),]", text):
        depth += (match[0] in "[{(") - (match[0] in "]})")
        if match[0] == "," and depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    last = text[start:].strip()
    return [*parts, last] if last else parts


def _body_tokens(listing: str, position: int) -> Iterator[tuple[str | None, str, int]]:
    depth = 1
    while match := _TOKEN.match(listing, position):
        text = match[match.lastindex or 0].strip()
        depth += (text == "{") - (text == "}")
        if depth == 0:
            return
        position = match.end()
        yield match.lastgroup, text, position
    raise Unsupported(f"the PTX from `{listing[position : position + 80].strip()}` on")


def _parse_instruction(text: str, scope: _Scope, source: str) -> Instruction:
    predicate, name, operands = _INSTRUCTION.findall(text)[0]
    guard = scope.resolve(predicate) if predicate else None
    if isinstance(guard, str):
        raise Unsupported(f"the undeclared predicate in `{text}`")
    opcode, *modifiers = name.split(".")
    parsed = [_parse_operand(operand, scope) for operand in split_commas(operands)]
    return Instruction(guard, opcode, modifiers, parsed, " ".join(text.split()), source)


def _parse_operand(text: str, scope: _Scope) -> Operand:
    if text.startswith("{"):
        return [_parse_operand(part, scope) for part in split_commas(text[1:-1])]
    if text.startswith("["):
        location, *tensor = split_commas(text[1:-1])
        base, _, offset = location.partition("+")
        names = split_commas(tensor[0].strip("{}")) if tensor else []
        coordinates = [_parse_operand(name, scope) for name in names]
        return Address(scope.resolve(base.strip()), int(offset or "0", 0), coordinates)
    if "|" in text:
        return [scope.resolve(part.strip()) for part in text.split("|")]
    return scope.resolve(text)
