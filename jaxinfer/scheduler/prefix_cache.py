"""Finds the pages of a sequence's longest cached prefix.

A full page is known by a SHA-256 chain over all that its keys depend on: the salt, the kind of
RoPE, every token up to the page's end, and which of them had sparse attention.
"""

import hashlib
from array import array

from jaxinfer.scheduler.pages import PagePool
from jaxinfer.scheduler.sequence import Sequence


def hash_pages(sequence: Sequence, count: int, page_size: int) -> None:
    """Extends the sequence's `page_hashes` to its first `count` pages."""
    hashes = sequence.page_hashes
    token_ids = sequence.token_ids
    segment_size = sequence.segment_size
    context_length = sequence.context_length
    for start in range(len(hashes) * page_size, count * page_size, page_size):
        before = hashes[-1] if hashes else sequence.cache_salt + bytes([sequence.extended_rope])
        if segment_size and start < context_length and not start % segment_size:
            # Selection sees the whole segment, so each of its pages depends on all of it.
            end = min(start + segment_size, context_length)
            num_dense = max(0, end - context_length + sequence.dense_tail)
            segment = array("i", [num_dense, *token_ids[start:end]]).tobytes()
            before = hashlib.sha256(b"sparse" + before + segment).digest()
        if sequence.decodes_sparsely and start <= context_length < start + page_size:
            before = hashlib.sha256(b"sparse from %d" % context_length + before).digest()
        page = array("i", token_ids[start : start + page_size]).tobytes()
        hashes.append(hashlib.sha256(before + page).digest())


def reusable_tokens(sequence: Sequence) -> int:
    """Cached tokens have no logits or hidden states, so those that need them must be computed."""
    if sequence.needs_prompt_states:
        return 0
    first_needed = len(sequence.token_ids)
    if sequence.needs_prompt_logprobs:
        first_needed = min(first_needed, sequence.params.prompt_logprobs_start)
    if sequence.segment_size and len(sequence.token_ids) == sequence.prompt_length:
        first_needed = min(first_needed, sequence.context_length)  # Its last segment reports.
    return max(0, first_needed - 1)


def resumable_pages(sequence: Sequence, pools: list[PagePool], page_size: int) -> list[int]:
    """The lengths of the runs of pages that every pool can resume from, from 0 up.

    A pool with a window needs only the pages that are still in sight at the run's end.
    """
    most = reusable_tokens(sequence) // page_size
    for pool in pools:
        if pool.window is None:
            most = _pages_before_a_miss(sequence, pool, most, page_size)
    hash_pages(sequence, most, page_size)
    usable = [_can_resume_at(sequence, count * page_size) for count in range(most + 1)]
    for pool in pools:
        last_miss = -1
        for count in range(1, most + 1):
            if pool.find(sequence.page_hashes[count - 1]) is None:
                last_miss = count - 1
            usable[count] &= last_miss < pool.first_visible(count * page_size, page_size)
    return [count for count in range(most + 1) if usable[count]]


def _can_resume_at(sequence: Sequence, position: int) -> bool:
    """A sparse segment is never split."""
    size = sequence.segment_size
    return not size or position % size == 0 or position >= sequence.context_length


def _pages_before_a_miss(sequence: Sequence, pool: PagePool, most: int, page_size: int) -> int:
    """It hashes no further than that, so that a new prompt costs little however long it is."""
    hashes = sequence.page_hashes
    for count in range(most):
        if count == len(hashes):
            hash_pages(sequence, count + 1, page_size)
        if pool.find(hashes[count]) is None:
            return count
    return most
