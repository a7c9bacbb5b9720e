"""Compiling many programs at once."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import jax
from tqdm.auto import tqdm

from jaxinfer.runner.pieces import Pieces
from jaxinfer.runner.programs import Call, Program

# Compiling one step of a large model can take a gigabyte of the host's memory.
MAX_THREADS = 8


def compile_all(calls: Iterable[Call], use_tqdm: bool) -> None:
    """Tracing holds the GIL and reads this thread's JAX settings, so it stays here. XLA compiles
    the traced programs in other threads meanwhile."""
    missing = {program: arguments for program, arguments in calls if program.compiled is None}
    # Hosts autotune a program together, so they must all be compiling the same one.
    num_threads = 1 if jax.process_count() > 1 else min(MAX_THREADS, os.cpu_count() or 1)
    threads = ThreadPoolExecutor(num_threads, thread_name_prefix="compile")
    progress = tqdm(
        desc="compiling", total=len(missing), unit="program", disable=not (use_tqdm and missing)
    )

    def compile_one(program: Program, finish: Callable[[], Pieces[jax.stages.Compiled]]) -> None:
        program.compiled = finish()
        progress.update()

    try:
        futures = [
            threads.submit(compile_one, program, program.prepare(*arguments))
            for program, arguments in missing.items()
        ]
        for future in futures:
            future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        progress.close()
