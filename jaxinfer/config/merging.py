"""Laying settings over others, as flags do over a config file, before they are validated."""

from collections.abc import Callable

from jaxinfer.config.kv_cache import METHOD_OPTIONS, options_of
from jaxinfer.config.sparse import BUDGET_KEYS, budgets_of
from jaxinfer.utils.dotted_keys import Values

# Takes a mapping's name, its old values and its new ones, and returns the old keys to drop.
FindConflicts = Callable[[str, Values, Values], set[str]]


def engine_conflicts(name: str, old: Values, new: Values) -> set[str]:
    """A new pattern or method drops those options of the old one that it would refuse."""
    if name == "sparse_attention" and (new.get("pattern") or new.get("config")):
        return {"pattern", "config", *BUDGET_KEYS} - budgets_of(new.get("pattern")).keys()
    if name == "kv_compression" and new.get("method") not in (None, old.get("method")):
        # A manifest has the old method's defaults filled in, and they are not the new one's.
        old_defaults = options_of(old.get("method", "snapkv"))
        chosen = {key for key in METHOD_OPTIONS if old.get(key) != old_defaults.get(key)}
        return set(METHOD_OPTIONS) - (chosen & options_of(new["method"]).keys())
    return set()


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
