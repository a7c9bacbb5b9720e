"""Spares a warm start the import of `AutoTokenizer`, which takes seconds.

It imports torch wherever that is installed, though all it does is to choose a class. So its choice
is kept on disk.
"""

import hashlib
import importlib
from pathlib import Path
from typing import Any

from jaxinfer.utils.disk_cache import CacheEntry, cache_root

# `AutoTokenizer` chooses by these, by the names of the other files, and by the folder's name.
DECIDING_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
_FOR_AUTO_ALONE = ("trust_remote_code", "mistral_format")


class AutoLoader:
    """Loads a local folder as `AutoTokenizer` does."""

    @staticmethod
    def from_pretrained(folder: Path, **options: Any) -> Any:
        import transformers

        files = {path.name: _digest(path) for path in sorted(folder.iterdir())}
        key = str(folder), files, options, transformers.__version__
        entry = CacheEntry(cache_root() / "tokenizers", key)
        if remembered := entry.read():
            module, _, name = remembered.decode().partition(":")
            own_options = {key: own for key, own in options.items() if key not in _FOR_AUTO_ALONE}
            chosen = getattr(importlib.import_module(module), name)
            return chosen.from_pretrained(folder, **own_options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        chosen = type(tokenizer)
        if chosen.__module__.startswith("transformers."):
            entry.write(f"{chosen.__module__}:{chosen.__name__}".encode())
        return tokenizer


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.name in DECIDING_FILES else None
