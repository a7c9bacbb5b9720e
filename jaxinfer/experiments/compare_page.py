"""Writes the page of `jaxinfer compare --output`."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from jaxinfer.experiments import compare_text
from jaxinfer.experiments.compare import Comparison, Flip, StoredRun
from jaxinfer.experiments.formatting import number
from jaxinfer.experiments.pages import render
from jaxinfer.experiments.pages.listing import Entry, Listing, Texts, present
from jaxinfer.experiments.pages.samples import (
    extracted_of,
    folded_texts,
    prompts_in_report,
    reference_of,
)
from jaxinfer.experiments.run_folder import REPORT
from jaxinfer.tasks import Prediction

_SIGNATURE = b'<meta name="generator" content="jaxinfer compare">'
_HEAD_BYTES = 1000


def require_room_for_page(path: Path) -> None:
    """Only an earlier comparison is replaced, so that a slip cannot cost a run one of its files."""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and _SIGNATURE not in head:
            raise ValueError(f"'{path}' exists, and is no page of compare; name another file")


def write_compare_page(path: Path, comparisons: Sequence[Comparison]) -> None:
    runs = [comparisons[0].a, *(comparison.b for comparison in comparisons)]
    filters = [_tag(run.name, higher) for run in runs[1:] for higher in (True, False)]
    page = render(
        "compare.html",
        text=compare_text,
        runs=runs,
        comparisons=comparisons,
        listing=Listing(chain.from_iterable(map(_entries, comparisons)), filters),
    )
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(page)


def _entries(comparison: Comparison) -> Iterator[Entry]:
    names = (comparison.a.name, comparison.b.name)
    a_samples = _flipped_samples(comparison.a, comparison.flips)
    b_samples = _flipped_samples(comparison.b, comparison.flips)
    for flip, a, b in zip(comparison.flips, a_samples, b_samples, strict=True):
        yield _entry(flip, names, a, b)


def _flipped_samples(run: StoredRun, flips: Sequence[Flip]) -> Iterator[Prediction]:
    """A run may be someone else's, so the input that its manifest names is not read."""
    prompts = prompts_in_report(run.path / REPORT, {flip.key[0] for flip in flips})
    for flip in flips:
        yield {"prompt": prompts.get(flip.key[0])} | run.prediction(flip.key)


def _entry(flip: Flip, names: tuple[str, str], a: Prediction, b: Prediction) -> Entry:
    def both(label: str, a_text: str | None, b_text: str | None) -> Texts:
        if a_text == b_text:
            return present((label, a_text))
        return present((f"{label} in {names[0]}", a_text), (f"{label} in {names[1]}", b_text))

    shown = [
        both("Reference", reference_of(a), reference_of(b)),
        both("Extracted", extracted_of(a), extracted_of(b)),
        both("Output", a["prediction"], b["prediction"]),
    ]
    a_folded = dict(folded_texts(a))
    b_folded = dict(folded_texts(b))
    folded = [
        both(label, a_folded.get(label), b_folded.get(label)) for label in a_folded | b_folded
    ]
    row_id, index = flip.key
    scores = f"{number(flip.a)} in {names[0]} and {number(flip.b)} in {names[1]}"
    return Entry(
        title=row_id,
        summary=f"scores {scores}; this is sample {index}",
        tags=[_tag(names[1], flip.b > flip.a)],
        shown=[texts for texts in shown if texts],
        folded=list(chain.from_iterable(folded)),
    )


def _tag(run_name: str, higher: bool) -> str:
    return f"{'higher' if higher else 'lower'} in {run_name}"
