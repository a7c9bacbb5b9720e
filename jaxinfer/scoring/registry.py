"""The metrics and extractors, by the names that a config gives them."""

import importlib.util
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jaxinfer.scoring import choices, latex, matching, numbers
from jaxinfer.scoring.benchmarks import References
from jaxinfer.scoring.user_code import import_code, is_code
from jaxinfer.utils.errors import brief, suggest

Extractor = Callable[[str], str | None]


class Metric(NamedTuple):
    score: Callable[[str, References], float]
    # This spells equal answers alike, so that a majority vote counts them together.
    canonical: Callable[[str], str] | None = None
    # This finds the answer in an output or a reference, unless the task names an extractor.
    extract: Extractor | None = None
    read_reference: Extractor | None = None  # It replaces `extract` for references.


METRICS = {
    "exact_match": Metric(matching.exact_match, matching.bare),
    "substring": Metric(matching.substring),
    "f1": Metric(matching.f1),
    "number": Metric(numbers.same_number, numbers.canonical_number, numbers.only_number),
    "math": Metric(latex.same_math, latex.canonical_math, latex.final_expression),
    "choice": Metric(
        choices.same_choice,
        choices.canonical_choice,
        choices.chosen_letter,
        choices.reference_letter,
    ),
}
EXTRACTORS: dict[str, Extractor] = {
    "last_number": numbers.last_number,
    "boxed": latex.boxed,
    "choice": choices.chosen_letter,
}


def check_metric(name: str) -> str:
    if name not in METRICS and not is_code(name):
        known = [*METRICS, "module:function"]
        raise ValueError(f"{brief(name)} is not known; {suggest(name, known)}")
    return name


def require_packages(metric: str | None) -> None:
    if metric == "math" and not importlib.util.find_spec("math_verify"):
        raise ValueError("the metric `math` needs math-verify: pip install 'jaxinfer[eval]'")


def check_extractor(value: Any) -> Any:
    """Refuses what `find_extractor` would not understand, without importing anything."""
    if isinstance(value, dict) and value.keys() == {"regex"} and isinstance(value["regex"], str):
        try:
            re.compile(value["regex"])
        except re.error as error:
            raise ValueError(f"{brief(value['regex'])} is not a valid regex ({error})") from None
    elif not (value is None or is_code(value) or (isinstance(value, str) and value in EXTRACTORS)):
        known = [*EXTRACTORS, "{regex: ...}", "module:function"]
        raise ValueError(f"{brief(value)} is not known; {suggest(value, known)}")
    return value


def find_extractor(value: str | dict[str, str]) -> Extractor:
    if isinstance(value, dict):
        return partial(_last_match, value["regex"])
    return EXTRACTORS.get(value) or partial(_as_text, import_code(value))


def _last_match(pattern: str, text: str) -> str | None:
    """Returns the first group that took part in the last match, or else the whole match."""
    for match in deque(re.finditer(pattern, text), maxlen=1):
        groups = (group for group in match.groups() if group is not None)
        return next(groups, match[0]).strip() or None
    return None


def _as_text(extract: Callable[[str], object], text: str) -> str | None:
    found = extract(text)
    return None if found is None else str(found)
