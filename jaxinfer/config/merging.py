"""Laying settings over others, as flags do over a config file, before they are validated."""

from collections.abc import Callable

from jaxinfer.config.sparse import PATTERNS
from jaxinfer.utils.dotted_keys import Values

# Takes a mapping's name, its old values and its new ones, and returns the old keys to drop.
FindConflicts = Callable[[str, Values, Values], set[str]]


def engine_conflicts(name: str, old: Values, new: Values) -> set[str]:
    """A new sparse pattern drops the old one and its budgets, which it would refuse."""
    if name != "sparse_attention" or not (new.get("pattern") or new.get("config")):
        return set()
    other_budgets = [keys for pattern, keys in PATTERNS.items() if pattern != new.get("pattern")]
    return {"pattern", "config"}.union(*other_budgets)


def merged(base: Values, changes: Values, conflicts: FindConflicts = engine_conflicts) -> Values:
    """Mappings merge key by key. Anything else, lists included, replaces what was there."""
    result = dict(base)
    for name, new in changes.items():
        old = base.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            dropped = conflicts(name, old, new)
            kept = {key: value for key, value in old.items() if key not in dropped}
            result[name] = merged(kept, new, conflicts)
        else:
            result[name] = new
    return result
