"""Eviction. A method of your own is a pure function from a `CachedHead` to a score for each key.

`scores.py` has the published methods. `cut.py` runs one on each KV head of a layer, and packs the
tokens with the highest scores into new pages.
"""

from jaxinfer.compression.head import CachedHead

__all__ = ["CachedHead"]
