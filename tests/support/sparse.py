"""The published selections in float64 NumPy, for one head and one segment, and dense attention
under a mask. `queries` start at position `start`, and `keys` run from 0 to the segment's end."""

import math

import numpy as np
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax

BLOCK = 64


def visible(start, end, window=None):
    distance = np.arange(start, end)[:, None] - np.arange(end)
    return (distance >= 0) & (distance < (window or end))


def probabilities(queries, keys, mask, soft_cap=None, sink=-np.inf):
    scores = queries @ keys.T / np.sqrt(keys.shape[1])
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    logits = np.column_stack([np.where(mask, scores, -np.inf), np.full(len(scores), sink)])
    return softmax(logits, axis=1)[:, :-1]


def line_masses(queries, keys, start, window=None, soft_cap=None):
    end = len(keys)
    weights = probabilities(queries, keys, visible(start, end, window), soft_cap)[-64:]
    by_column, by_offset = weights.sum(axis=0), np.zeros(end)
    for position, row in zip(range(end - len(weights), end), weights, strict=True):
        by_offset[: position + 1] += row[position::-1]
    return by_column, by_offset


def vertical_slash_lines(queries, keys, start, vertical, slash, window=None):
    by_column, by_offset = line_masses(queries, keys, start, window)
    by_column[:30] = by_offset[:100] = np.inf
    return (
        np.argsort(-by_column, kind="stable")[: max(vertical, 30)],
        np.argsort(-by_offset, kind="stable")[: max(slash, 50)],
    )


def vertical_slash(queries, keys, start, vertical, slash, window=None):
    columns, offsets = vertical_slash_lines(queries, keys, start, vertical, slash, window)
    distance = np.arange(start, len(keys))[:, None] - np.arange(len(keys))
    return widened(np.isin(distance, offsets), start, offsets) | np.isin(range(len(keys)), columns)


def a_shape(queries, keys, start, sinks, local, window=None):
    distance = np.arange(start, len(keys))[:, None] - np.arange(len(keys))
    return widened((np.arange(len(keys)) < sinks) | (distance < local), start, range(local))


def block_sparse(queries, keys, start, blocks, window=None):
    def means(rows):
        return [rows[first : first + BLOCK].sum(0) / BLOCK for first in range(0, len(rows), BLOCK)]

    seen, chosen = visible(start, len(keys), window), np.zeros((len(queries), len(keys)), bool)
    for first, query in zip(range(0, len(queries), BLOCK), means(queries), strict=True):
        rows = slice(first, first + BLOCK)
        ranked = np.argsort([-query @ key for key in means(keys)])
        for block in [n for n in ranked if seen[rows, n * BLOCK : (n + 1) * BLOCK].any()][:blocks]:
            chosen[rows, block * BLOCK : (block + 1) * BLOCK] = True
    return chosen


def xattention(queries, keys, start, threshold, stride, window=None):
    end, size = keys.shape
    queries, keys = (np.pad(rows, ((0, -len(rows) % 128), (0, 0))) for rows in (queries, keys))
    scores = sum(queries[stride - 1 - t :: stride] @ keys[t::stride].T for t in range(stride))
    seen = visible(start, len(keys), window)[::stride, ::stride]
    weights = softmax(np.where(seen, scores / stride / np.sqrt(size), -np.inf), axis=1)
    weights[math.ceil((end - start) / stride) :] = 0
    cells = 128 // stride
    masses = weights.reshape(-1, cells, len(keys) // 128, cells).sum(axis=(1, 3))
    chosen = np.zeros(masses.shape, bool)
    for row, mass in enumerate(masses):
        chosen[row, [0, start // 128 + row]] = True
        for block in np.argsort(-mass):
            chosen[row, block] |= mass[chosen[row]].sum() < threshold * mass.sum()
    return chosen.repeat(128, axis=0).repeat(128, axis=1)[: end - start, :end]


def widened(mask, start, offsets):
    """Widens a mask to whole tiles. A short last block of queries gets those of a whole one."""
    rows, keys = mask.shape
    distance = np.arange(start + rows, start + rows + -rows % BLOCK)[:, None] - np.arange(keys)
    mask = np.pad(np.vstack([mask, np.isin(distance, offsets)]), ((0, 0), (0, -keys % BLOCK)))
    tiles = mask.reshape(len(mask) // BLOCK, BLOCK, -1, BLOCK).any(axis=(1, 3))
    return tiles.repeat(BLOCK, axis=0).repeat(BLOCK, axis=1)[:rows, :keys]


def attended(chosen, start, window=None):
    """Adds each block's own keys, and widens the columns on the window's edge to whole blocks."""
    end = chosen.shape[1]
    query_block = np.arange(start, end)[:, None] // BLOCK
    key_block = np.arange(end) // BLOCK
    if window:
        on_edge = (query_block - key_block + 1) * BLOCK > window
        chosen = chosen | widened(chosen & on_edge, start, [])
    return (chosen | (query_block == key_block)) & visible(start, end, window)


def mask_of(index, head, start, end, window=None):
    """Counts how often a `SparseIndex` names each pair, as [queries, keys]."""
    blocks, columns, column_mask = (np.asarray(part[head]) for part in index)
    named = blocks.repeat(BLOCK, axis=1).astype(int)
    for row, used in enumerate(column_mask):
        np.add.at(named[row], columns[used], 1)
    return named.repeat(BLOCK, axis=0)[: end - start, :end] * visible(start, end, window)


def tri_shape(queries, keys, start, sinks, local, last, prompt_length):
    positions = np.arange(start, len(keys))
    block_ends = np.minimum((positions // BLOCK + 1) * BLOCK, prompt_length)
    is_dense = block_ends > prompt_length - last
    return a_shape(queries, keys, start, sinks, local) | is_dense[:, None]


def flexprefill(queries, keys, start, gamma, tau, min_budget):
    """Returns the mask, and whether the head was query-aware."""
    end, size = keys.shape

    def pooled(rows, reduce):
        return np.array([reduce(rows[at : at + 128], 0) for at in range(0, len(rows), 128)])

    def fewest_that_cover(masses):
        order = np.argsort(-masses, kind="stable")
        return order[: np.searchsorted(np.cumsum(masses[order]), gamma * masses.sum()) + 1]

    lines = line_masses(queries, keys, start)
    key_means = pooled(keys, np.mean)
    estimate = softmax(key_means @ queries[-64:].mean(axis=0) / np.sqrt(size))
    is_query_aware = jensenshannon(estimate, pooled(lines[0], np.sum)) < tau
    least = math.ceil(min_budget / 128)
    chosen = []
    for masses in lines:
        count = least if is_query_aware else max(least, len(fewest_that_cover(masses)) // 128 + 1)
        by_block = pooled(masses, np.sum)
        by_block[0] = np.inf
        chosen.append(np.argsort(-by_block, kind="stable")[:count])
    key_block = np.arange(len(key_means))
    query_block = np.arange(start // 128, len(key_means))[:, None]
    blocks = np.isin(key_block, chosen[0]) | np.isin(query_block - key_block, chosen[1])
    if is_query_aware:
        scores = pooled(queries, np.mean) @ key_means.T / np.sqrt(size)
        masses = softmax(np.where(key_block <= query_block, scores, -np.inf), axis=1)
        blocks.flat[fewest_that_cover(masses.ravel())] = True
    return blocks.repeat(128, axis=0).repeat(128, axis=1)[: end - start, :end], is_query_aware
