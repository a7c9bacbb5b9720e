"""Finds the edges, which are the lengths at which an engine changes how it works."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from jaxinfer.checkpoint.model_config import rope_settings
from jaxinfer.scheduler.kv_cache import pages_for_window
from jaxinfer.scheduler.pages import window_of
from jaxinfer.utils.rounding import cdiv, round_up
from jaxinfer.utils.sample_text import python_manual
from jaxinfer.verify.comparison import SPAN
from jaxinfer.verify.settings import DEFAULT_LENGTH, LONGEST_DEFAULT_EDGE
from jaxinfer.verify.subject import Subject

# A probe's prompt ends TOKENS_BEFORE an edge, and its output ends TOKENS_AFTER it.
TOKENS_BEFORE = 2
TOKENS_AFTER = SPAN + 1
# The sample text is cut here into prompts so short that a full batch of them starts in one step.
SHORT_PROMPT_BOUNDS = (0, 5, 11, 18)
CHARACTERS_PER_TOKEN = 8  # This is more than English has.

Edges = dict[int, str]  # Each length has its name in the report.


def find_edges(
    subject: Subject, max_length: int | None, affordable_length: int
) -> tuple[Edges, Edges]:
    """Returns the edges to check, in order, and those that lie beyond either length."""
    names = _names_by_length(subject)
    reachable = {edge for edge in names if TOKENS_BEFORE < edge <= subject.longest - TOKENS_AFTER}
    if max_length is None:
        max_length = _default_max_length(subject, reachable)
    last_edge = min(max_length, affordable_length) - TOKENS_AFTER
    if last_edge <= TOKENS_BEFORE:
        least = TOKENS_BEFORE + TOKENS_AFTER + 1
        raise ValueError(f"a context of {subject.longest} tokens is too short; checks need {least}")
    names[last_edge].append("longest")
    edges = {edge: ", ".join(names[edge]) for edge in sorted(reachable | {last_edge})}
    to_check = {edge: name for edge, name in edges.items() if edge <= last_edge}
    too_far = {edge: name for edge, name in edges.items() if edge > last_edge}
    return to_check, too_far


def _names_by_length(subject: Subject) -> defaultdict[int, list[str]]:
    shapes = subject.layout.shapes
    names: defaultdict[int, list[str]] = defaultdict(list)
    names[round_up(TOKENS_BEFORE + 1, shapes.page_size)].append("page")
    for size in shapes.token_buckets:
        names[size].append("chunk" if size == shapes.max_tokens else "bucket")
    for window in filter(None, map(window_of, subject.layout.spec.pools)):
        names[window].append("window")
    for length in {rope.original for rope in rope_settings(subject.checkpoint.hf_config)}:
        names[length].append("original RoPE length")
    if shapes.segment:
        names[shapes.segment].append("sparse segment")
    return names


def _default_max_length(subject: Subject, edges: set[int]) -> int:
    """Returns a length that passes each nearby edge, and the start of sparse prefill."""
    lengths = [edge + TOKENS_AFTER for edge in edges if edge <= LONGEST_DEFAULT_EDGE]
    sparse = subject.config.sparse_attention
    if sparse and sparse.min_tokens and sparse.min_tokens <= LONGEST_DEFAULT_EDGE:
        lengths.append(sparse.min_tokens + TOKENS_BEFORE + TOKENS_AFTER)
    return max([DEFAULT_LENGTH, *lengths])


def largest_decode_batch(subject: Subject) -> int:
    """Returns how many of the short prompts a replica can decode at once."""
    shapes = subject.layout.shapes
    longest_prompt = max(end - start for start, end in pairwise(SHORT_PROMPT_BOUNDS))
    num_rows = min(shapes.max_sequences, subject.layout.num_states or shapes.max_sequences)
    for pool, num_pages in subject.layout.pages_by_pool.items():
        pages_per_row = cdiv(longest_prompt + TOKENS_AFTER - 1, shapes.page_size)
        if window := window_of(pool):
            pages_per_row = min(pages_per_row, pages_for_window(window, shapes.page_size))
        num_rows = min(num_rows, num_pages // pages_per_row)
    return max(1, num_rows)


def sample_text_ids(subject: Subject, length: int) -> list[int]:
    """Returns the tokens from which the probes' prompts are cut.

    They are prose, since a model is unsure of random tokens and rounding then moves logits more.
    """
    vocab_size = subject.layout.spec.vocab_size
    if subject.input_processor.vocabulary is None:
        return np.random.default_rng(0).integers(vocab_size, size=length).tolist()
    text = " ".join(python_manual().split())[: length * CHARACTERS_PER_TOKEN]
    token_ids = np.resize(subject.llm.tokenize(text).token_ids, length)
    return (token_ids % vocab_size).tolist()
