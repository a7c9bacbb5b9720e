"""Checks and times the kernels and the engine on a GPU. It downloads nothing.

Each part runs in a process of its own, with a time limit, so that a crash or a hang costs only that
part. The checks run side by side, and then the timed parts one after another. All of it ends within
eight minutes, and a part may use the time that earlier ones have left.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Part(NamedTuple):
    function: str  # in gpu_parts; it takes `toy` and yields a row for each result
    timed_seconds: int = 0  # that are kept for it, if it needs the GPU to itself


PARTS = {
    "kernels": Part("kernels.against_xla"),
    "products": Part("products.against_xla"),
    "llama": Part("engine.llama"),
    "gemma": Part("engine.gemma"),
    "mixtral": Part("engine.mixtral"),
    "float32": Part("engine.float32"),
    "sparse": Part("engine.sparse"),
    "invariance": Part("engine.invariance"),
    "attention-speed": Part("attention_speed.measure", 45),
    "product-speed": Part("products.measure", 35),
    "sparse-speed": Part("sparse_speed.measure", 50),
    "engine-speed": Part("engine_speed.measure", 150),
    "tiles": Part("tiles.measure", 60),
}
SECONDS = 470


def run_here(name: str, toy: bool, rows_path: Path) -> None:
    module, function = PARTS[name].function.split(".")
    with rows_path.open("w", buffering=1) as rows:
        for row in getattr(importlib.import_module(f"gpu_parts.{module}"), function)(toy):
            print(json.dumps(row), file=rows)


def run_apart(name: str, toy: bool, deadline: float) -> dict[str, Any]:
    part, environment, started = PARTS[name], dict(os.environ), time.monotonic()
    if not part.timed_seconds:
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    limit = max(0, deadline - started)
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, __file__, name, "--rows", file.name, *["--toy"] * toy]
        try:
            ended = subprocess.run(
                command, env=environment, timeout=limit, stderr=subprocess.PIPE, text=True
            )
            error = ended.returncode and f"exit status {ended.returncode}\n{ended.stderr[-3000:]}"
        except subprocess.TimeoutExpired:
            error = f"stopped after {limit:.0f} s; run it alone, or with more --seconds"
        rows = [json.loads(line) for line in file if line.endswith("\n")]
    ok = not error and all(row.get("ok", True) for row in rows)
    seconds = round(time.monotonic() - started)
    lines = [f"{name}: {'ok' if ok else 'FAILED'} in {seconds} s", *map(describe, rows)]
    print("\n  ".join([*lines, error] if error else lines), flush=True)
    return {"ok": ok, "seconds": seconds, "error": error or None, "rows": rows}


def describe(row: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in row.items()
        if not isinstance(value, list)
    ).removeprefix("name ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for a CPU")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all of the parts")
    parser.add_argument("--rows", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part is called {min(unknown)!r}; choose from {', '.join(PARTS)}")
    if options.rows:
        run_here(names[0], options.toy, options.rows)
        return

    results: dict[str, Any] = {}

    timed = [name for name in names if PARTS[name].timed_seconds]
    end, scale = time.monotonic() + options.seconds, min(1, options.seconds / SECONDS)

    def run(name: str) -> None:
        later = timed[timed.index(name) + 1 :] if name in timed else timed
        kept = scale * sum(PARTS[other].timed_seconds for other in later)
        results[name] = run_apart(name, options.toy, end - kept)

    try:
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as together:
            list(together.map(run, [name for name in names if name not in timed]))
        for name in timed:
            run(name)
    finally:
        options.output.write_text(json.dumps({"format_version": 1, "parts": results}, indent=1))
    if failed := [name for name, result in results.items() if not result["ok"]]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
