"""Nested mappings, addressed by dotted keys such as `sampling.temperature`."""

from typing import Any

Values = dict[str, Any]

MISSING: Any = object()  # None cannot mark a missing key, since it is a value in configs.


def value_at(values: Any, dotted: str) -> Any:
    """Returns the value of a dotted key, or MISSING."""
    for key in dotted.split("."):
        values = values.get(key, MISSING) if isinstance(values, dict) else MISSING
    return values


def nested(dotted: str, value: Any) -> Values:
    """Turns `a.b` and 1 into {"a": {"b": 1}}."""
    key, _, rest = dotted.partition(".")
    return {key: nested(rest, value) if rest else value}


def flattened(values: Values, prefix: str = "") -> Values:
    """Turns {"a": {"b": 1}} into {"a.b": 1}."""
    flat: Values = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
