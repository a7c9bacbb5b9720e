"""Engines behind one face, for `peers.py`. Each peer has `load(model) -> Generate`."""

from collections.abc import Callable

# Greedy tokens for each prompt: exactly so many, whatever they are.
Generate = Callable[[list[list[int]], list[int]], list[list[int]]]

BATCH = 32  # sequences at once, in every engine
CONTEXT = 4096 + 64
GPU_SHARE = 0.3
