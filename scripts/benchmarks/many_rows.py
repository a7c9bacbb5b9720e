"""Checks that scoring and reporting a run take linear time and flat memory.

python -m scripts.benchmarks.many_rows

It makes up a finished run of each size, and gives it to `jaxinfer score` in a new process, which
reads the input, extracts and scores every answer, and writes the metrics and the report. If there
is a browser, it then opens the report. It exits 1 if a row of the largest run takes over 1.5 times
as long as one of the smallest, or if the peak memory grows by over a fifth. A million rows need
about 3 GB in TMPDIR, and a quarter of an hour or more.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.experiments.input_hash import INPUT, hash_input
from jaxinfer.experiments.manifest import SCORING_VERSION, Manifest
from jaxinfer.experiments.run_folder import MANIFEST, METRICS, REPORT, RunFolder
from jaxinfer.experiments.tasks import make_task
from jaxinfer.utils.sample_text import python_manual
from scripts.browser import find_browser, headless_browser

MAX_TIME_GROWTH = 1.5
MAX_MEMORY_GROWTH = 1.2
SCORING = ["task.extract=last_number", "task.metric=number", "task.group_by=[level]"]
WORDS = python_manual().split()


def input_rows(num_rows: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for row in range(num_rows):
        yield {"prompt": " ".join(rng.choices(WORDS, k=45)), "answer": row, "level": row % 5}


def predictions(num_rows: int) -> Iterator[dict[str, Any]]:
    """Three answers in four are right."""
    rng = random.Random(1)
    for row in range(num_rows):
        answer = row if row % 4 else row + 1
        yield {
            "id": row,
            "index": 0,
            "prediction": f"{' '.join(rng.choices(WORDS, k=55))} The answer is {answer:,}.",
            "token_ids": rng.choices(range(50_000), k=80),
            "finish_reason": "stop",
            "looping": False,
            "prompt_tokens": 60,
            "ground_truth": [str(row)],
            "score": 0.0,
        }


def make_run(path: Path, num_rows: int) -> None:
    path.mkdir()
    with (path / "input.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in input_rows(num_rows))
    task = make_task({"name": "generate", "input": str(path / "input.jsonl")})
    manifest = Manifest(
        scoring_version=SCORING_VERSION,
        config={
            "engine": {"model": "none", "dtype": "float32"},
            "sampling": {"n": 1},
            "task": task.model_dump(mode="json"),
        },
        experiment={INPUT: hash_input(task)},
        model_revision=None,
        prompts_hash="",
        samples=num_rows,
        token_caps=[],
        versions={},
        devices=["cpu"],
        attention_backend="xla",
    )
    folder = RunFolder(path)
    folder.write_json(MANIFEST, manifest.model_dump())
    folder.write_predictions(predictions(num_rows))
    folder.write_json(METRICS, {"speed": None})


def score(run: Path, scored: Path) -> tuple[float, int]:
    """Returns the command's seconds of CPU time and its bytes of peak memory."""
    command = [sys.executable, "-m", "jaxinfer", "score", run, *SCORING, f"output_dir={scored}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    assert json.loads((scored / METRICS).read_text())["score"] == 0.75
    return usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss


def seconds_to_open(report: Path, num_rows: int) -> float:
    """Times the page until it shows its first samples."""
    if not (program := find_browser()):
        return float("nan")
    with headless_browser(program) as browser:
        page = browser.new_page()
        page.set_default_timeout(300_000)
        started = time.perf_counter()
        page.goto(report.as_uri())
        page.locator("#status", has_text=f"1 to 50 of {num_rows:,}").wait_for()
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    options = parser.parse_args()

    print("   rows  CPU seconds  µs a row  peak MiB  report MB  seconds to open")
    row_times = []
    peaks = []
    for num_rows in options.counts:
        with tempfile.TemporaryDirectory() as top:
            make_run(Path(top, "run"), num_rows)
            seconds, peak = score(Path(top, "run"), Path(top, "scored"))
            report = Path(top, "scored", REPORT)
            row_times.append(1e6 * seconds / num_rows)
            peaks.append(peak / 2**20)
            costs = f"{seconds:12.1f} {row_times[-1]:9.0f} {peaks[-1]:9.0f}"
            print(f"{num_rows:7} {costs} {report.stat().st_size / 1e6:10.1f}", end=" ", flush=True)
            print(f"{seconds_to_open(report, num_rows):16.1f}")
    is_slower = row_times[-1] > MAX_TIME_GROWTH * row_times[0]
    sys.exit(is_slower or peaks[-1] > MAX_MEMORY_GROWTH * peaks[0])


if __name__ == "__main__":
    main()
