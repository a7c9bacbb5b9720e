"""One interface to each engine, for `peers.py`. Each peer has a `load` for a `Generate`."""

from collections.abc import Callable

# It takes prompts and output lengths, and returns exactly so many greedy tokens for each prompt.
Generate = Callable[[list[list[int]], list[int]], list[list[int]]]

MAX_NUM_SEQS = 32  # Every engine runs so many sequences at once.
MAX_MODEL_LEN = 4096 + 64
GPU_MEMORY_UTILIZATION = 0.3
