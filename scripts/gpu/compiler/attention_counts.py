"""Measures how evenly the planner spreads Llama-3.1-8B's attention over an H100.

python -m scripts.gpu.compiler.attention_counts
"""

import dataclasses
import os
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.runner.step_inputs import decode_bucket, prefill_bucket
from pallas_kernels import decode_attention, pages_shape, prefill_attention
from pallas_kernels.gpu.architecture import Gpu, interpreting
from pallas_kernels.paged_attention.mosaic import configure
from pallas_kernels.paged_attention.plan import Plan, PlanShape, job_for_turn, make_plan
from scripts.gpu.compiler.gpus import CARDS
from scripts.gpu.compiler.kernels import MachineCode, compile_kernel
from scripts.gpu.compiler_report import print_table

LONG = 65536
# A case has each sequence's length, and how many of its tokens are new.
CASES = {
    "beside a 200-token prompt": ([LONG, 200], [1, 200]),
    "beside 63 decodes of 1k": ([LONG] + [1024] * 63, [1] * 64),
}
# The script also prints these.
FURTHER_CASES = {
    "one decode of 4k": ([4096], [1]),
    "one decode of 20k": ([20000], [1]),
    "one decode of 64k": ([LONG], [1]),
    "one decode of 70k": ([70000], [1]),
    "256 decodes of 4k": ([4096] * 256, [1] * 256),
    "256 tokens at the end of 128k": ([2 * LONG], [256]),
    "8,192 tokens at the end of 128k": ([2 * LONG], [8192]),
}
# Mosaic lists a kernel's resources only the first time that a process compiles it.
_compiled: dict[tuple[tuple[int, ...], bool], MachineCode] = {}


class Balance(NamedTuple):
    imbalance: float  # the busiest thread block's keys, over an even share for each block that fits
    temporary_bytes: int


def attention_imbalance(batch_invariant: bool = False) -> float:
    """Returns the worse of two cases with one 64k decode. It compiles two kernels for an H100."""
    return max(balance(*case, batch_invariant).imbalance for case in CASES.values())


def balance(lengths: list[int], new_tokens: list[int], batch_invariant: bool) -> Balance:
    card = CARDS["h100"]
    config = EngineConfig(model="llama-3.1-8b")
    spec = Checkpoint(config).spec
    shapes = StepShapes.from_config(config, spec.max_length, on_cpu=False)
    layer = spec.layers[0].mixer
    options = dataclasses.replace(layer.options, batch_invariant=batch_invariant)
    is_decode = max(new_tokens) == 1
    if is_decode:
        bucket = decode_bucket(shapes, len(lengths))
    else:
        bucket = prefill_bucket(shapes, sum(new_tokens))
    rows = bucket.rows
    token_axes = (rows, 1) if is_decode else (bucket.tokens,)

    like = jax.ShapeDtypeStruct
    queries = like((*token_axes, layer.num_heads, layer.head_size), spec.dtype)
    pool = pages_shape(shapes.max_pages, layer.num_kv_heads, shapes.page_size, layer.head_size)
    table = like((rows, shapes.max_pages), "int32")
    row_lengths = padded(lengths, rows)
    query_starts = np.cumsum([0, *padded(new_tokens, rows)], dtype=np.int32)

    arrays = [queries, like(pool, spec.dtype), table, row_lengths]
    operation = decode_attention if is_decode else prefill_attention
    key = queries.shape, batch_invariant
    if key not in _compiled:
        _compiled[key] = compile_kernel(
            card,
            partial(operation, options=options, backend="mosaic"),
            arrays if is_decode else [*arrays, query_starts],
        )
    code = _compiled[key]
    with interpreting(Gpu(card.capability[0], card.multiprocessors)):
        _, shape = configure(queries.shape, pool, table.shape, options)
    plan = jax.jit(partial(make_plan, shape))(row_lengths, query_starts)
    keys = keys_by_thread_block(shape, plan)
    even_share = keys.sum() / (code.resident_blocks * card.multiprocessors)
    return Balance(float(keys.max() / even_share), code.temporary_bytes)


def keys_by_thread_block(shape: PlanShape, plan: Plan) -> np.ndarray:
    """Counts the keys that each thread block loads, over all of its jobs."""
    job_keys = np.repeat(plan.items.num_blocks, shape.jobs_per_item) * shape.block_keys
    turns = np.arange(len(job_keys) // shape.thread_blocks + 1, dtype=np.int32)
    blocks = np.arange(shape.thread_blocks, dtype=np.int32)
    jobs = job_for_turn(jax.numpy.asarray(turns[:, None]), jax.numpy.asarray(blocks), len(blocks))
    return np.pad(job_keys, (0, shape.thread_blocks))[jobs].sum(axis=0)


def main() -> None:
    table = []
    for name, case in (CASES | FURTHER_CASES).items():
        row = {"case": name}
        for form, batch_invariant in {"default": False, "invariant": True}.items():
            imbalance, temporary_bytes = balance(*case, batch_invariant)
            row[f"{form} imbalance"] = f"{imbalance:.2f}"
            row[f"{form} temporaries, MiB"] = f"{temporary_bytes / 2**20:.1f}"
        table.append(row)
    print_table(table)


if __name__ == "__main__":
    # Without a driver, the CUDA plugin's version check can crash the process.
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    main()
