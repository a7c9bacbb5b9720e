"""Matmuls of a few rows on a CPU, written as loops that read each weight once, where it lies.

XLA's matmul library first copies the weights into a layout of its own. With a few rows, that copy
takes longer than the multiplication.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.cpu import EMULATES_BFLOAT16, VECTOR_REGISTERS, sums_in_one_loop
from pallas_kernels.matmuls.packed import FLOAT_CODINGS, RUN, PackedMatrices, middle_code

# Each row has a sum for each stream, and those get half of the registers.
MAX_SUMS = VECTOR_REGISTERS // 2
# The library catches up sooner where it has bf16 instructions, which these loops cannot use.
MAX_ROWS = MAX_SUMS // 2 if EMULATES_BFLOAT16 else MAX_SUMS // 4
# Unpacking is repeated for each row, so with more than these it is better done once.
MAX_PACKED_ROWS = 4
# A smaller matrix stays in the CPU's cache, where the library's copy is cheap.
MIN_WEIGHTS = 1 << 16
# Reading several parts of a matrix at once hides the memory's latency. The older CPUs need more.
MAX_STREAMS = 4 if EMULATES_BFLOAT16 else 2
# A sum of up to so many terms is written out, which saves a call into the library.
MAX_WRITTEN_TERMS = 64


def dense_loop_takes(x: Array, matrix: Array) -> bool:
    return len(x) <= MAX_ROWS and matrix.size >= MIN_WEIGHTS


def dense_loop(x: Array, matrix: Array) -> Array:
    """Return `x @ matrix.T` in float32. It is fast only if compiled with `REORDERED_SUMS`."""
    num_outputs, num_inputs = matrix.shape
    num_streams = math.gcd(MAX_STREAMS if len(x) * MAX_STREAMS <= MAX_SUMS else 2, num_outputs)
    # The barrier keeps XLA from computing the activations again for every output.
    rows = lax.optimization_barrier(x.astype(matrix.dtype).astype(jnp.float32))
    streams = matrix.reshape(num_streams, -1, num_inputs)
    products = [row * stream.astype(jnp.float32) for row in rows for stream in streams]
    return jnp.concatenate(sums_in_one_loop(products, axis=1)).reshape(len(x), num_outputs)


def packed_loop_takes(x: Array, matrices: PackedMatrices) -> bool:
    _, num_inputs, num_outputs = matrices.shape
    return (
        len(x) <= MAX_PACKED_ROWS
        and num_inputs * num_outputs >= MIN_WEIGHTS
        and matrices.coding not in FLOAT_CODINGS
        and matrices.group_size >= RUN * 16 // matrices.bits
    )


def packed_loop(x: Array, matrices: PackedMatrices) -> Array:
    """Return `x @ matrices[0]` in float32, unpacking each weight in a register."""
    bits = matrices.bits
    num_fields = 16 // bits
    # Each field of a block of `RUN` words is a run of consecutive inputs.
    words = matrices.words.reshape(-1, RUN, matrices.shape[2])
    num_blocks = len(words)
    blocks = x.astype(jnp.float32).reshape(len(x), num_blocks, num_fields, RUN, 1)
    blocks, block_sums = lax.optimization_barrier((blocks, blocks.sum(axis=(2, 3))))

    def term(field: int, index: int) -> Array:
        codes = (words[:, index].astype(jnp.int32) >> bits * field) & ((1 << bits) - 1)
        return blocks[:, :, field, index] * codes.astype(jnp.float32)

    def by_block(by_group: Array) -> Array:
        return jnp.repeat(by_group[0], num_blocks // by_group.shape[1], axis=0)

    # The sums are written out, so that the loop that LLVM vectorizes is the one over the outputs.
    totals = sum(sum(term(field, index) for index in range(RUN)) for field in range(num_fields))
    zeros = middle_code(matrices.coding) if matrices.zeros is None else by_block(matrices.zeros)
    scaled = lax.optimization_barrier((totals - zeros * block_sums) * by_block(matrices.scales))
    if num_blocks > MAX_WRITTEN_TERMS:
        return scaled.sum(axis=1)
    return lax.optimization_barrier(sum(scaled[:, block] for block in range(num_blocks)))
