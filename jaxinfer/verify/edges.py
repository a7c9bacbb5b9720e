"""The lengths at which an engine changes how it works, and a text to cut to them."""

from collections import defaultdict

import numpy as np

from jaxinfer.checkpoint.model_config import rope_settings
from jaxinfer.scheduler.kv_cache import pages_for_window
from jaxinfer.utils.sample_text import python_manual
from jaxinfer.verify.settings import DEFAULT_LENGTH, LONGEST_DEFAULT_EDGE
from jaxinfer.verify.subject import Subject

# Rounding to 16 bits moves single positions far, so they are judged by the median of a run.
RUN = 9
# A probe's prompt ends this far before an edge, and its output this far after it.
BEFORE, AFTER = 2, RUN + 1
CROWD_CUTS = (0, 5, 11, 18)  # of the text, into prompts so short that all start in one step
CHARACTERS_PER_TOKEN = 8  # more than English has

Edges = dict[int, str]


def find_edges(subject: Subject, max_length: int | None, affordable: int) -> tuple[Edges, Edges]:
    """Those to check, in order, and those that are too far."""
    shapes, spec = subject.layout.shapes, subject.layout.spec
    names: defaultdict[int, list[str]] = defaultdict(list)
    names[shapes.page_size * -(-(BEFORE + 1) // shapes.page_size)].append("page")
    for size in shapes.token_buckets:
        names[size].append("chunk" if size == shapes.max_tokens else "bucket")
    for window in filter(None, spec.windows):
        names[window].append("window")
    for length in {rope.original for rope in rope_settings(subject.checkpoint.settings)}:
        names[length].append("original RoPE length")
    if shapes.segment:
        names[shapes.segment].append("sparse segment")

    reachable = {length for length in names if BEFORE < length <= subject.longest - AFTER}
    if max_length is None:
        near = [length + AFTER for length in reachable if length <= LONGEST_DEFAULT_EDGE]
        sparse_from = subject.config.sparse_attention and subject.config.sparse_attention.min_tokens
        if sparse_from and sparse_from <= LONGEST_DEFAULT_EDGE:
            near.append(sparse_from + BEFORE + AFTER)
        max_length = max([DEFAULT_LENGTH, *near])
    last = min(max_length, affordable) - AFTER
    if last <= BEFORE:
        least = BEFORE + AFTER + 1
        raise ValueError(f"a context of {subject.longest} tokens is too short; checks need {least}")
    names[last].append("longest")
    edges = {length: ", ".join(names[length]) for length in sorted(reachable | {last})}
    return (
        {length: name for length, name in edges.items() if length <= last},
        {length: name for length, name in edges.items() if length > last},
    )


def largest_crowd(subject: Subject) -> int:
    """How many of the short prompts a replica can decode at once."""
    shapes = subject.layout.shapes
    whole = -(-(max(np.diff(CROWD_CUTS).tolist()) + AFTER - 1) // shapes.page_size)
    fitting = (
        pages // (min(whole, pages_for_window(window, shapes.page_size)) if window else whole)
        for window, pages in subject.layout.pages_by_window.items()
    )
    return max(1, min(shapes.max_sequences, *fitting))


def sample_tokens(subject: Subject, length: int) -> list[int]:
    """Prose, since a model is unsure of random tokens and rounding then moves its logits more."""
    vocab_size = subject.layout.spec.vocab_size
    if subject.input_processor.vocabulary is None:
        return np.random.default_rng(0).integers(vocab_size, size=length).tolist()
    text = " ".join(python_manual().split())[: length * CHARACTERS_PER_TOKEN]
    return (np.resize(subject.llm.tokenize(text).token_ids, length) % vocab_size).tolist()
