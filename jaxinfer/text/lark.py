"""Building a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# Free whitespace would let a model write it forever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Each rule for JSON repeats its options and definitions, so a small schema can make a vast grammar.
MAX_CHARACTERS = 1 << 20
# These make llguidance enforce what it can of a schema, and not refuse the rest.
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}


class Lark:
    """Collects the rules of one grammar. Each method returns an expression to use in another."""

    def __init__(self, marker_ids: Mapping[str, int], whitespace_pattern: str | None) -> None:
        """`marker_ids` has the tokens that a grammar can only name by their id."""
        self._marker_ids = marker_ids
        self._markers = any_marker(marker_ids)
        self._spacing = json_spacing(whitespace_pattern)
        self._rules: list[str] = []
        self._size = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, expression: str, options: str = "") -> str:
        self._size += len(expression)
        if self._size > MAX_CHARACTERS:
            raise ValueError(f"the grammar would exceed the limit of {MAX_CHARACTERS} characters")
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def markup(self, text: str) -> str:
        """A format's own text, in which a marker is the token that the model knows."""
        parts = filter(None, self._markers.split(text))
        ids = self._marker_ids
        return " ".join(f"<[{ids[part]}]>" if part in ids else literal(part) for part in parts)

    def text_until(self, end: str) -> str:
        """Any text that does not spell `end`, and then `end`."""
        if end not in self._marker_ids:
            return self.rule(f"/(?s:.*)/ {literal(end)}", "[lazy]")
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: /(?s:.*)/ & ~(/(?s:.*)/ {literal(end)} /(?s:.*)/)")
        return f"{name} {self.markup(end)}"

    def json(self, schema: dict[str, Any], is_strict: bool = True) -> str:
        given = schema.get("x-guidance", {})
        if not isinstance(given, dict):
            raise ValueError("x-guidance should be an object")
        options = self._spacing | ({} if is_strict else _BEST_EFFORT) | given
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def in_order(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Takes expressions, each with whether it is required. It puts `separator` between those
        that appear."""
        gap = self.markup(separator)
        from_here = ""  # What may follow if nothing has been written yet.
        after_one = ""
        for expression, is_required in reversed(items):
            item = self.rule(expression)
            first = f"{item} {after_one}"
            from_here = self.rule(first if is_required else f"{first} | {from_here or literal('')}")
            after_one = self.rule(f"({gap} {item}){'' if is_required else '?'} {after_one}")
        return from_here


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_spacing(whitespace_pattern: str | None) -> Any:
    """Returns llguidance's options for the white space in JSON."""
    return _ONE_LINE if whitespace_pattern is None else {"whitespace_pattern": whitespace_pattern}


def any_marker(markers: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest marker that fits, in a group so that `split` keeps it."""
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
