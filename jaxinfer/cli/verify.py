"""`jaxinfer verify`."""

import dataclasses
import importlib.util
import math
from pathlib import Path
from typing import Any

from jaxinfer.cli.engine_flags import EngineFlags
from jaxinfer.cli.terminal import printable, require_room_for_report, write_report
from jaxinfer.config import EngineConfig
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.config_search import is_config
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.verify.settings import NEEDS_TORCH, VerifySettings

FORMAT_VERSION = 1
MISMATCH = 3  # This exit status tells a failed check from a mistake in the command.
_DESCRIPTION = (
    "Check a model or a run's config against a reference, and find the cause of a mismatch."
)
_MODEL_HELP = "a hub name, a folder, or a run's config: quickstart, mine.yaml, manifest.json"


def main(arguments: list[str]) -> int:
    config, settings, run = read_arguments(arguments)
    if settings.reference == "transformers" and not importlib.util.find_spec("torch"):
        raise ValueError(f"transformers cannot be the reference: {NEEDS_TORCH}")
    if run:
        run.task.require_rows()  # This also finds a missing file before the model loads.
    if output := settings.output_json and Path(settings.output_json).expanduser():
        require_room_for_report(output, "verify")

    from jaxinfer.verify.verification import Verification

    verification = Verification(config, settings, run)
    findings: list[dict[str, Any]] = []
    for finding in verification.findings():
        if not findings or findings[-1]["section"] != finding.section:
            print(f"\n{finding.section}")
        print(printable(f"  {finding.status:8} {finding.check:28} {finding.detail}"), flush=True)
        findings.append(dataclasses.asdict(finding))
    statuses = [finding["status"] for finding in findings]
    ok = "FAILED" not in statuses
    print(f"\n{'passed' if ok else 'FAILED'}, with {statuses.count('warning')} warning(s)")
    if output:
        report = {
            "ok": ok,
            "engine": verification.settings_in_effect.model_dump(mode="json"),
            "findings": [entry | {"values": _finite(entry["values"])} for entry in findings],
        }
        write_report(output, "verify", FORMAT_VERSION, report)
    return 0 if ok else MISMATCH


def read_arguments(arguments: list[str]) -> tuple[EngineConfig, VerifySettings, RunConfig | None]:
    runs: list[RunConfig] = []

    def from_run_config(name: str) -> dict[str, Any] | None:
        if not is_config(name):
            return None
        first, *others = load_plan(name).points
        if others:
            print(f"this config sweeps {1 + len(others)} runs; checking the first")
        runs.append(first.config)
        return first.config.engine.model_dump(exclude_unset=True)

    flags = EngineFlags("verify", _DESCRIPTION, VerifySettings, _MODEL_HELP, from_run_config)
    config, values = flags.read(arguments)
    settings = VerifySettings(**values)
    run = runs[0] if runs else None
    if run or settings.prompt or settings.input:
        run = settings.run_of(config, run)
    return config, settings, run


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """Replaces NaN and infinity, which JSON lacks, by null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }
