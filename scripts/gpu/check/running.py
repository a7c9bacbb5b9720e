"""Runs each part in a separate process, so that a crash or a hang costs only that part."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from scripts.gpu.check.parts import Part
from scripts.gpu.check.results import Machine, Result, Results, Status

CHECKOUT = Path(__file__).resolve().parents[3]
MACHINE_PART = Part("scripts.gpu.check.child:machine", 60, is_timed=False)
LIMIT_OVER_ESTIMATE = 2
ERROR_CHARACTERS = 3000
POLL_SECONDS = 0.1


class Outcome(NamedTuple):
    """What a part's process left behind."""

    rows: list[dict[str, Any]]
    error: str | None
    was_stopped: bool


def describe_machine(toy: bool) -> Machine:
    """Asks another process, since starting JAX in this one would hold on to the GPU's memory."""
    limit = LIMIT_OVER_ESTIMATE * MACHINE_PART.seconds
    outcome = _run_process(MACHINE_PART, toy, limit, threading.Event())
    if outcome.error:
        raise ValueError(f"JAX did not start: {outcome.error}")
    (row,) = outcome.rows
    if row["platform"] != "gpu" and not toy:
        raise ValueError("JAX sees no GPU; --toy rehearses the parts on a CPU")
    return Machine(row["card"], row["jax"])


def run_parts(
    parts: Mapping[str, Part],
    machine: Machine,
    results: Results,
    seconds: float,
    part_seconds: float | None = None,
) -> list[Result]:
    """Run, in order, each part that fits into what is left of `seconds`."""
    deadline = time.monotonic() + seconds
    interrupted = threading.Event()

    def run_if_it_fits(name: str) -> Result | None:
        part = parts[name]
        part_limit = part_seconds or LIMIT_OVER_ESTIMATE * part.seconds
        time_left = deadline - time.monotonic()
        if interrupted.is_set() or time_left < min(part.seconds, part_limit):
            return None
        return _run_part(name, part, machine, results.toy, part_limit, time_left, interrupted)

    ended = []
    for batch in _batches(parts):
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) * 3 // 4)) as pool:
            try:
                for future in as_completed([pool.submit(run_if_it_fits, name) for name in batch]):
                    if result := future.result():
                        results.add([result])
                        ended.append(result)
                        print(_report(result), flush=True)
            except BaseException:
                interrupted.set()  # Otherwise the pool would wait for its running parts.
                raise
    return ended


def _batches(parts: Mapping[str, Part]) -> list[list[str]]:
    """Neighbouring checks run side by side, and a timed part runs alone."""
    batches: list[list[str]] = []
    for name, part in parts.items():
        if batches and not part.is_timed and not parts[batches[-1][0]].is_timed:
            batches[-1].append(name)
        else:
            batches.append([name])
    return batches


def _run_part(
    name: str,
    part: Part,
    machine: Machine,
    toy: bool,
    part_limit: float,
    time_left: float,
    interrupted: threading.Event,
) -> Result:
    started = time.monotonic()
    rows, error, was_stopped = _run_process(part, toy, min(part_limit, time_left), interrupted)
    rows_are_ok = all(row.get("ok", True) for row in rows)
    status: Status = "passed" if rows_are_ok and not error else "failed"
    if was_stopped and rows_are_ok and time_left < part_limit:
        status = "unfinished"
    seconds = round(time.monotonic() - started)
    return Result(name, *machine, datetime.now(UTC).isoformat(), status, seconds, error, rows)


def _run_process(part: Part, toy: bool, limit: float, interrupted: threading.Event) -> Outcome:
    with tempfile.NamedTemporaryFile("r") as rows, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-P", "-m", "scripts.gpu.check.child", part.function, rows.name]
        if toy:
            command.append("--toy")
        deadline = time.monotonic() + limit
        with subprocess.Popen(command, env=_environment(part, toy), stderr=log) as process:
            try:
                while (code := process.poll()) is None and time.monotonic() < deadline:
                    if interrupted.wait(POLL_SECONDS):
                        break
            finally:
                process.kill()
        log.seek(0)
        ending = f"stopped after {limit:.0f} s" if code is None else f"exit status {code}"
        error = f"{ending}\n{log.read().decode(errors='replace')[-ERROR_CHARACTERS:]}"
        found = [json.loads(line) for line in rows if line.endswith("\n")]
    return Outcome(found, None if code == 0 else error, was_stopped=code is None)


def _environment(part: Part, toy: bool) -> dict[str, str]:
    environment = dict(os.environ)
    # The checkout comes first, so that it need not be installed and no other copy is measured.
    paths = [str(CHECKOUT), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment["HF_HUB_OFFLINE"] = "1"
    if toy:
        # XLA has a worker thread for each CPU device. With fewer workers than an interpreted
        # kernel has warpgroups, those can wait for each other for ever.
        environment.setdefault("JAX_NUM_CPU_DEVICES", "8")
    if not part.is_timed:
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    elif "XLA_CLIENT_MEM_FRACTION" not in environment:
        # This is the engine's default, which it cannot set once a part has started JAX.
        environment.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    return environment


def _report(result: Result) -> str:
    lines = [f"{result.part}: {result.status} in {result.seconds} s"]
    for row in result.rows:
        figures = {key: value for key, value in row.items() if key not in ("goal", "profile")}
        lines.append(_describe(figures).removeprefix("name "))
        if by_scope := row.get("profile", {}).get("scopes"):
            lines.append(f"  microseconds: {_describe(by_scope)}")
    return "\n  ".join([*lines, result.error] if result.error else lines)


def _describe(figures: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in figures.items()
    )
