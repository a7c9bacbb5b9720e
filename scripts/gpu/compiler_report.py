"""Reports the resources that the kernels and Llama-3.1-8B's steps compile to. It needs no GPU.

python -m scripts.gpu.compiler_report [CARD ...]
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from scripts.gpu.compiler.gpus import CARDS

STEPS = {"decode, 1 sequence": 1, "decode, 32": 32, "decode, 256": 256, "prefill, 8192": 8192}
# These instructions show that a kernel uses tensor cores, asynchronous copies or warp roles.
NOTABLE_INSTRUCTIONS = ("HGMMA", "HMMA", "UTMALDG", "LDGSTS", "USETMAXREG")


def rows(card: str, only: str) -> Iterator[dict[str, Any]]:
    """Compiles each kernel and step that matches the pattern `only`, and yields its figures."""
    from scripts.gpu.compiler.kernels import KERNELS, compile_kernel

    for name, kernel in KERNELS.items():
        if re.search(only, f"kernel: {name}") and _has_room(card, name):
            code = compile_kernel(CARDS[card], *kernel)
            yield {
                "kernel": name,
                "architecture": code.architecture,
                "threads": code.threads,
                "registers": code.registers,
                "spilled bytes": code.spilled_bytes,
                "shared KiB": round(code.shared_bytes / 1024),
                "blocks a multiprocessor": code.resident_blocks,
                "serialized": "Performance Loss" in code.listing,
                "uses": [
                    word for word in NOTABLE_INSTRUCTIONS if re.search(rf"\b{word}\b", code.listing)
                ],
            }
    for name, size in STEPS.items():
        if re.search(only, f"step: {name}"):
            from scripts.gpu.compiler.steps import measure_llama_8b

            step, launches, temporaries = measure_llama_8b(CARDS[card], "decode" in name, size)
            yield {
                "step": name,
                "launches a layer": round(launches, 1),
                "CUDA graphs": step.graphs(),
                "launches outside": step.outside_graphs(),
                "temporaries, MiB": round(temporaries / 2**20),
                "copies of weights or pool": len(step.moved_arrays()),
            }


def _has_room(card: str, kernel: str) -> bool:
    """The widest attention kernels need more than 100 KiB of shared memory."""
    return CARDS[card].shared_memory_kib > 100 or not re.search("head 512|latent", kernel)


def rows_apart(card: str, only: str = "") -> list[dict[str, Any]]:
    """Runs `rows` in a new process, since Mosaic keeps the first architecture of a process."""
    command = [sys.executable, "-m", __spec__.name, card, "--only", only, "--json"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


def print_table(table: list[dict[str, Any]]) -> None:
    lines = [list(table[0])]
    for row in table:
        lines.append([" ".join(x) if isinstance(x, list) else str(x) for x in row.values()])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", metavar="CARD", help=f"of {', '.join(CARDS)}")
    parser.add_argument("--only", default="", help="a pattern such as 'kernel: decode' or 'step'")
    parser.add_argument("--json", action="store_true", help="a line for each row, for one card")
    options = parser.parse_args()
    if set(options.cards) - set(CARDS) or (options.json and len(options.cards) != 1):
        parser.error(f"choose cards from {', '.join(CARDS)}, and with --json just one")
    if options.json:
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
        for row in rows(options.cards[0], options.only):
            print(json.dumps(row), flush=True)
        return
    for card in options.cards or CARDS:
        print(CARDS[card].name, end="\n\n", flush=True)
        found = rows_apart(card, options.only)
        for kind in ("kernel", "step"):
            if table := [row for row in found if kind in row]:
                print_table(table)


if __name__ == "__main__":
    main()
