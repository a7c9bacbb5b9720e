"""YAML as people write it, with limits, and with errors that name the line."""

import re
from pathlib import Path
from typing import Any

import yaml

from jaxinfer.utils.text_files import read_text

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000  # with aliases expanded

# libyaml's parser accepts a question mark inside [...], and the pure Python one does not.
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
# These decide the type of an unquoted value. 1e-3 is a number, as in YAML 1.2, while `no`, 007,
# 12:30 and dates stay text, since they may be a stop string or a reference.
_PLAIN_VALUES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(_Base):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + tag, re.compile(f"({form})$")) for tag, form in _PLAIN_VALUES.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Refuses a key that appears twice, where PyYAML would silently keep the last."""
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _at(key, f"the key {key.value!r} appears twice")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _NewlineLoader(_Loader):
    def construct_scalar(self, node: yaml.ScalarNode) -> Any:
        text = super().construct_scalar(node)
        is_quoted = bool(node.style)
        return text if is_quoted else with_newlines(text)


def with_newlines(text: str) -> str:
    return text.replace("\\n", "\n")


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, MAX_BYTES), str(path))


def parse_yaml(text: str, source: str, unquoted_newlines: bool = False) -> Any:
    r"""Errors name `source`. With `unquoted_newlines`, `\n` needs no double quotes."""
    try:
        _check_limits(text)
        return yaml.load(text, _NewlineLoader if unquoted_newlines else _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        hint = ""
        if "\t" in "".join(text.split("\n")[line : line + 1]):
            hint = "; indent with spaces, not tabs"
        elif "mapping values" in str(error.problem):
            hint = "; check the indentation, and put text that has ': ' in quotes"
        problem = " ".join(filter(None, [error.problem, error.context]))
        raise ValueError(f"{source}, line {line + 1}: {problem}{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{source}: {' '.join(str(error).split())}") from None


def _check_limits(text: str) -> None:
    """Counts depth and values in the parser's events, before anything recurses or expands."""
    open_collections: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            # An alias to a collection that is still open would expand without end.
            anchor_sizes[event.anchor] = MAX_VALUES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchor_sizes[anchor] = values - before
        values += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise _at(event, f"nested deeper than {MAX_DEPTH} levels")
        if values > MAX_VALUES:
            raise _at(event, f"more than {MAX_VALUES} values")


def _at(place: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)
