"""Compares two runs sample by sample."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from jaxinfer.experiments.intervals import Interval, difference_interval, weighted_interval
from jaxinfer.experiments.manifest import BEFORE_THE_SETTING, SCORING_VERSION, Manifest
from jaxinfer.experiments.metrics import Outcome, bounded_exp, row_means
from jaxinfer.experiments.parts import PARTS
from jaxinfer.experiments.run_folder import MANIFEST, SWEEP, RunFolder, key_of, read_manifest
from jaxinfer.experiments.tasks import make_task
from jaxinfer.experiments.tasks.base import Prediction, shared_length
from jaxinfer.utils.dotted_keys import flattened

CONTEXT_CHARACTERS = 20
SHOWN_CHARACTERS = 30
_LOGPROBS = ("logprobs", "prompt_logprobs", "token_logprobs")


class Divergence(NamedTuple):
    id: int | str
    sample: int
    token: int  # the position in the output, from 0
    shared: str  # the text just before it
    a: str
    b: str


class Difference(NamedTuple):
    a: float
    b: float
    change: float  # b - a; for perplexity, b / a
    interval: Interval | None
    rows: int


@dataclass
class Comparison:
    settings: dict[str, tuple[Any, Any]]
    paired: int = 0
    same_but_for_logprobs: int = 0
    divergences: list[Divergence] = field(default_factory=list)
    differences: dict[str, Difference] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def compare_runs(first: Path, second: Path) -> Comparison:
    a_folder, a_manifest = _open(first)
    b_folder, b_manifest = _open(second)
    comparison = Comparison(_different_settings(a_manifest, b_manifest))
    b_offsets = b_folder.offsets()
    a_count = 0
    other_questions = 0
    pairs: list[tuple[Outcome, Outcome]] = []
    score_a = _scorer(a_manifest)
    score_b = _scorer(b_manifest)
    for a in map(score_a, a_folder.predictions()):
        a_count += 1
        if key_of(a) not in b_offsets:
            continue
        b = score_b(b_folder.prediction_at(b_offsets[key_of(a)]))
        pairs.append((Outcome.of(a), Outcome.of(b)))
        other_questions += a.get("ground_truth") != b.get("ground_truth")
        if a["token_ids"] != b["token_ids"]:
            comparison.divergences.append(_divergence(a, b))
        elif any(a[name] != b[name] for name in _LOGPROBS if name in a and name in b):
            comparison.same_but_for_logprobs += 1
    comparison.paired = len(pairs)
    comparison.differences = _differences(pairs)

    for name, count, manifest in (("A", a_count, a_manifest), ("B", len(b_offsets), b_manifest)):
        if count < manifest.samples:
            comparison.warnings.append(
                f"{name} is unfinished: {count} of {manifest.samples} samples"
            )
        if count > len(pairs):
            comparison.warnings.append(f"{count - len(pairs)} samples are in {name} alone")
    if other_questions:
        comparison.warnings.append(f"{other_questions} pairs have different ground truths")
    same_model = "model_files" not in a_manifest.different_files(b_manifest)
    if same_model and a_manifest.original_rope_length != b_manifest.original_rope_length:
        comparison.warnings.append(
            "the runs extend RoPE at different lengths; an older jaxinfer did so for every sequence"
        )
    if a_manifest.prompts_hash != b_manifest.prompts_hash:
        comparison.warnings.append("the runs' tokenized prompts differ")
    return comparison


def _open(path: Path) -> tuple[RunFolder, Manifest]:
    folder = path.parent if path.is_file() else path
    if (folder / SWEEP).exists():
        raise ValueError(f"'{folder}' holds a sweep; name one of the runs in it")
    if (folder / PARTS).exists() and not (folder / MANIFEST).exists():
        raise ValueError(f"'{folder}' holds a split run whose parts are not merged yet")
    return RunFolder(folder), read_manifest(folder / MANIFEST)


def _scorer(run: Manifest) -> Callable[[Prediction], Prediction]:
    """An older run is scored anew, or a change in the scorer would look like one in the model."""
    if run.scoring_version < SCORING_VERSION:
        return make_task(run.config["task"]).rescored
    return lambda prediction: prediction


def _different_settings(a: Manifest, b: Manifest) -> dict[str, tuple[Any, Any]]:
    a_settings = BEFORE_THE_SETTING | flattened(a.config | a.environment)
    b_settings = BEFORE_THE_SETTING | flattened(b.config | b.environment)
    for name, (a_hash, b_hash) in a.different_files(b).items():
        a_settings[name] = a_hash[:12]
        b_settings[name] = b_hash[:12]
    return {
        key: (a_settings.get(key), b_settings.get(key))
        for key in a_settings | b_settings
        if key != "output_dir" and a_settings.get(key) != b_settings.get(key)
    }


def _divergence(a: Prediction, b: Prediction) -> Divergence:
    token = shared_length(a["token_ids"], b["token_ids"])
    at = shared_length(a["prediction"], b["prediction"])
    shared = a["prediction"][max(at - CONTEXT_CHARACTERS, 0) : at]
    rests = (side["prediction"][at : at + SHOWN_CHARACTERS] for side in (a, b))
    return Divergence(a["id"], a["index"], token, shared, *rests)


def _differences(pairs: list[tuple[Outcome, Outcome]]) -> dict[str, Difference]:
    differences = {}
    answers = [(a, b) for a, b in pairs if a.losses is None and b.losses is None]
    scored = [(a, b) for a, b in answers if None not in (a.score, b.score)]
    for name, usable in (("score", scored), ("stopped", answers)):
        if usable:
            a_means = row_means((a for a, _ in usable), attrgetter(name)).values()
            b_means = row_means((b for _, b in usable), attrgetter(name)).values()
            changes = [b - a for a, b in zip(a_means, b_means, strict=True)]
            differences[name] = Difference(
                fmean(a_means),
                fmean(b_means),
                fmean(changes),
                difference_interval(changes),
                len(changes),
            )
    # Windows pair up only if they hold the same number of tokens.
    if losses := [(a.loss, b.loss) for a, b in pairs if a.loss.tokens == b.loss.tokens > 0]:
        sizes = [a.tokens for a, _ in losses]
        changes = [(b.total - a.total) / a.tokens for a, b in losses]
        before = sum(a.total for a, _ in losses) / sum(sizes)
        change = fmean(changes, sizes)
        ends = weighted_interval(changes, sizes)
        differences["perplexity"] = Difference(
            bounded_exp(before),
            bounded_exp(before + change),
            bounded_exp(change),
            ends and (bounded_exp(ends[0]), bounded_exp(ends[1])),
            len(losses),
        )
    return differences
