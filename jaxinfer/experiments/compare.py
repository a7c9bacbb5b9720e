"""Compares runs with a baseline, sample by sample."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import NamedTuple

from jaxinfer.experiments.intervals import Interval, RunningMean, weighted_interval
from jaxinfer.experiments.manifest import SCORING_VERSION, Manifest
from jaxinfer.experiments.metrics.outcome import Loss, Outcome
from jaxinfer.experiments.metrics.perplexity import bounded_exp
from jaxinfer.experiments.metrics.summary import row_figures
from jaxinfer.experiments.parts import PARTS
from jaxinfer.experiments.run_folder import MANIFEST, SWEEP, RunFolder, SampleKey, read_manifest
from jaxinfer.experiments.scorer import given_references
from jaxinfer.experiments.tasks import make_task
from jaxinfer.experiments.tasks.base import shared_length
from jaxinfer.tasks import Prediction

CONTEXT_CHARACTERS = 20
SHOWN_CHARACTERS = 30
_LOGPROBS = ("logprobs", "prompt_logprobs", "token_logprobs")
# `strict_score` follows from `score` and `stopped`, and pass@1 is `score` again.
_NOT_COMPARED = ("strict_score", "pass@1")


class StoredRun:
    """A run's folder, finished or not, under the letter that stands for it in a comparison."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path.parent if path.is_file() else path
        if (self.path / SWEEP).exists():
            raise ValueError(
                f"'{self.path}' holds a sweep; name the runs in it, as with {self.path}/*/"
            )
        if (self.path / PARTS).exists() and not (self.path / MANIFEST).exists():
            raise ValueError(f"'{self.path}' holds a split run whose parts are not merged yet")
        self.manifest = read_manifest(self.path / MANIFEST)
        self._folder = RunFolder(self.path)
        self._rescored = _upgrader(self.manifest)

    @cached_property
    def offsets(self) -> dict[SampleKey, int]:
        return self._folder.offsets()

    def prediction(self, key: SampleKey) -> Prediction:
        return self._rescored(self._folder.prediction_at(self.offsets[key]))


class Divergence(NamedTuple):
    id: int | str
    sample: int
    token: int  # the position in the output, from 0
    shared: str  # the text just before it
    a: str
    b: str


class Flip(NamedTuple):
    """A row whose score differs, and the sample of it whose score moved most in that direction."""

    key: SampleKey
    a: float
    b: float


class Difference(NamedTuple):
    a: float
    b: float
    change: float  # b - a; for perplexity, b / a
    interval: Interval | None
    rows: int


@dataclass
class Comparison:
    a: StoredRun
    b: StoredRun
    paired: int = 0
    same_but_for_logprobs: int = 0
    other_ground_truths: int = 0
    scorer_failures: int = 0
    divergences: list[Divergence] = field(default_factory=list)
    flips: list[Flip] = field(default_factory=list)
    differences: dict[str, Difference] = field(default_factory=dict)


def open_runs(paths: Sequence[Path]) -> list[StoredRun]:
    """The runs are named A to Z, then A2 to Z2, and so on."""
    runs = []
    for position, path in enumerate(paths):
        lap, letter = divmod(position, len(ascii_uppercase))
        runs.append(StoredRun(f"{ascii_uppercase[letter]}{lap + 1 if lap else ''}", path))
    return runs


def compare_runs(a: StoredRun, b: StoredRun) -> Comparison:
    comparison = Comparison(a, b)
    differences = _PairedDifferences()
    for keys in _shared_rows(a, b):
        pairs = [(a.prediction(key), b.prediction(key)) for key in keys]
        for pair in pairs:
            _compare_samples(comparison, *pair)
        a_samples, b_samples = zip(*(_scored_alike(*pair) for pair in pairs), strict=True)
        differences.add_row(a_samples, b_samples)
        if flip := _flip(keys, a_samples, b_samples):
            comparison.flips.append(flip)
    comparison.differences = differences.results()
    return comparison


def _upgrader(run: Manifest) -> Callable[[Prediction], Prediction]:
    """An older run is scored anew, or a change in the scorer would look like one in the model."""
    if run.scoring_version < SCORING_VERSION:
        return make_task(run.config["task"]).upgraded
    return lambda prediction: prediction


def _shared_rows(a: StoredRun, b: StoredRun) -> Iterable[list[SampleKey]]:
    """Gathers the shared samples by row, since an unfinished run has them scattered."""
    rows = defaultdict(list)
    for key in a.offsets:
        if key in b.offsets:
            rows[key[0]].append(key)
    return rows.values()


def _compare_samples(comparison: Comparison, a: Prediction, b: Prediction) -> None:
    comparison.paired += 1
    comparison.other_ground_truths += given_references(a) != given_references(b)
    comparison.scorer_failures += "score_error" in a or "score_error" in b
    if a["token_ids"] != b["token_ids"]:
        comparison.divergences.append(_divergence(a, b))
    elif any(a[name] != b[name] for name in _LOGPROBS if name in a and name in b):
        comparison.same_but_for_logprobs += 1


def _divergence(a: Prediction, b: Prediction) -> Divergence:
    token = shared_length(a["token_ids"], b["token_ids"])
    at = shared_length(a["prediction"], b["prediction"])
    shared = a["prediction"][max(at - CONTEXT_CHARACTERS, 0) : at]
    rests = (side["prediction"][at : at + SHOWN_CHARACTERS] for side in (a, b))
    return Divergence(a["id"], a["index"], token, shared, *rests)


def _scored_alike(*pair: Prediction) -> list[Outcome]:
    """A score counts only if its partner has one too. Windows of a text are compared by loss."""
    outcomes = list(map(Outcome.of, pair))
    if all(outcome.score is not None and outcome.losses is None for outcome in outcomes):
        return outcomes
    return [outcome._replace(score=None) for outcome in outcomes]


def _flip(keys: Sequence[SampleKey], a: Sequence[Outcome], b: Sequence[Outcome]) -> Flip | None:
    scores = {
        key: (a_sample.score, b_sample.score)
        for key, a_sample, b_sample in zip(keys, a, b, strict=True)
        if a_sample.score is not None and b_sample.score is not None
    }
    if not scores:
        return None
    before, after = map(fmean, zip(*scores.values(), strict=True))
    if before == after:
        return None
    furthest = max if after > before else min
    return Flip(furthest(scores, key=lambda key: scores[key][1] - scores[key][0]), before, after)


class _PairedDifferences:
    def __init__(self) -> None:
        self._a: dict[str, RunningMean] = defaultdict(RunningMean)
        self._b: dict[str, RunningMean] = defaultdict(RunningMean)
        self._changes: dict[str, RunningMean] = defaultdict(lambda: RunningMean(low=-1))
        self._losses: list[tuple[Loss, Loss]] = []

    def add_row(self, a: Sequence[Outcome], b: Sequence[Outcome]) -> None:
        b_figures = row_figures(b)
        for name, value in row_figures(a).items():
            if name in b_figures and name not in _NOT_COMPARED:
                self._a[name].add(value)
                self._b[name].add(b_figures[name])
                self._changes[name].add(b_figures[name] - value)
        # Windows pair up only if they hold the same number of tokens.
        if a[0].loss.tokens == b[0].loss.tokens > 0:
            self._losses.append((a[0].loss, b[0].loss))

    def results(self) -> dict[str, Difference]:
        differences = {}
        for name in sorted(self._changes, key=lambda name: name != "score"):
            changes = self._changes[name]
            a = self._a[name].mean
            b = self._b[name].mean
            differences[name] = Difference(a, b, changes.mean, changes.interval, changes.count)
        if self._losses:
            differences["perplexity"] = _perplexity_ratio(self._losses)
        return differences


def _perplexity_ratio(losses: Sequence[tuple[Loss, Loss]]) -> Difference:
    sizes = [a.tokens for a, _ in losses]
    changes = [(b.total - a.total) / a.tokens for a, b in losses]
    before = sum(a.total for a, _ in losses) / sum(sizes)
    change = fmean(changes, sizes)
    ends = weighted_interval(changes, sizes)
    return Difference(
        bounded_exp(before),
        bounded_exp(before + change),
        bounded_exp(change),
        ends and (bounded_exp(ends[0]), bounded_exp(ends[1])),
        len(losses),
    )
