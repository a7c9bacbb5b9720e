"""Two runs side by side, sample by sample."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from jaxinfer.experiments.intervals import Interval, difference_interval, weighted_interval
from jaxinfer.experiments.manifest import SCORING_VERSION, Manifest
from jaxinfer.experiments.metrics import Outcome, bounded_exp, row_means
from jaxinfer.experiments.parts import PARTS
from jaxinfer.experiments.run_folder import MANIFEST, SWEEP, RunFolder, key_of, read_manifest
from jaxinfer.experiments.tasks import make_task
from jaxinfer.experiments.tasks.base import Prediction, shared_length
from jaxinfer.utils.dotted_keys import flattened

CONTEXT_CHARACTERS, SHOWN_CHARACTERS = 20, 30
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
    (a, a_manifest), (b, b_manifest) = _open(first), _open(second)
    comparison = Comparison(_different_settings(a_manifest, b_manifest))
    b_offsets, a_count, other_questions = b.offsets(), 0, 0
    pairs: list[tuple[Outcome, Outcome]] = []
    score_a = _scorer(a_manifest)
    score_b = _scorer(b_manifest)
    for own in map(score_a, a.predictions()):
        a_count += 1
        if key_of(own) not in b_offsets:
            continue
        other = score_b(b.prediction_at(b_offsets[key_of(own)]))
        pairs.append((Outcome.of(own), Outcome.of(other)))
        other_questions += own.get("ground_truth") != other.get("ground_truth")
        if own["token_ids"] != other["token_ids"]:
            comparison.divergences.append(_divergence(own, other))
        elif any(own[name] != other[name] for name in _LOGPROBS if name in own and name in other):
            comparison.same_but_for_logprobs += 1
    comparison.paired, comparison.differences = len(pairs), _differences(pairs)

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
    own, other = (flattened(run.config | run.environment) for run in (a, b))
    for name, (first, second) in a.different_files(b).items():
        own[name] = first[:12]
        other[name] = second[:12]
    keys = [key for key in own | other if key != "output_dir"]
    return {key: (own.get(key), other.get(key)) for key in keys if own.get(key) != other.get(key)}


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
            own, other = (
                list(row_means(side, attrgetter(name)).values())
                for side in zip(*usable, strict=True)
            )
            changes = [after - before for before, after in zip(own, other, strict=True)]
            differences[name] = Difference(
                fmean(own), fmean(other), fmean(changes), difference_interval(changes), len(own)
            )
    # Windows pair up only if they hold the same number of tokens.
    if losses := [(a.loss, b.loss) for a, b in pairs if a.loss.tokens == b.loss.tokens > 0]:
        sizes = [a.tokens for a, _ in losses]
        changes = [(b.total - a.total) / a.tokens for a, b in losses]
        before = sum(a.total for a, _ in losses) / sum(sizes)
        change, ends = fmean(changes, sizes), weighted_interval(changes, sizes)
        differences["perplexity"] = Difference(
            bounded_exp(before),
            bounded_exp(before + change),
            bounded_exp(change),
            ends and (bounded_exp(ends[0]), bounded_exp(ends[1])),
            len(losses),
        )
    return differences
