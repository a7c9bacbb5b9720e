"""Answers in LaTeX. math-verify decides whether two of them are equal."""

import functools
import re
import threading
from typing import Any

from jaxinfer.scoring.benchmarks import References

TIME_LIMIT_SECONDS = 5
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s$]+))")
_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\{[^{}]*\}|\\[A-Za-z]+|\\.")
# In `xy - 3`, an operator follows the letters, so they are no word.
_PROSE = re.compile(r"[A-Za-z]{2}(?::| +\w)|\$")
_WORD = re.compile(r"[A-Z][A-Za-z]{2,}")
_BASE = re.compile(r"[0-9]_\{?([0-9]+)")
_DELIMITED = re.compile(r"\$+([^$]+)\$+|\\[(\[](.+)\\[)\]]", re.DOTALL)


def boxed(text: str) -> str | None:
    r"""Returns the content of the last `\boxed{}`, or None if that is empty or was cut off."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    if without_braces := boxes[-1][1]:
        return without_braces.removesuffix(".")
    content = text[boxes[-1].end() :]
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", content):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return content[: brace.start()].strip() or None
    return None


def final_expression(text: str) -> str | None:
    """Returns what is boxed, else a text that is all mathematics, else what math-verify finds."""
    if _BOX.search(text):
        return boxed(text)
    if not (_PROSE.search(_COMMAND.sub("", text)) or r"\(" in text or r"\[" in text):
        return text.strip().removesuffix(".") or None
    return next((found for found in _parse(text) if isinstance(found, str)), None)


def same_math(text: str, references: References) -> float:
    from math_verify import verify  # It is optional, and slow to import.

    answer = _expression(text)
    golds = [_expression(gold) for gold in references if not _differ_in_spelling(text, gold)]
    return float(any(verify(gold, answer, timeout_seconds=_time_limit()) for gold in golds))


def canonical_math(text: str) -> str:
    r"""Spellings of one number, such as 0.5 and `\frac12`, agree. Nothing else is simplified."""
    from sympy import Float, Rational

    parsed = next(iter(_expression(text)), text)
    try:
        return str(Rational(str(parsed)) if isinstance(parsed, Float) else parsed)
    except (TypeError, ValueError):  # Python refuses to convert a number with thousands of digits.
        return text


def _differ_in_spelling(text: str, reference: str) -> bool:
    """math-verify takes "Amy" and "May" for one product, and ignores the base in `52_8`."""
    words = [_WORD.fullmatch(each.strip()) for each in (text, reference)]
    if words[0] and words[1]:
        return words[0][0].lower() != words[1][0].lower()
    bases = [_BASE.findall(each) for each in (text, reference)]
    return all(bases) and bases[0] != bases[1]


def _expression(text: str) -> list[Any]:
    """Parses an answer that has been extracted, though perhaps with a box or dollars round it."""
    delimited = _DELIMITED.fullmatch(text.strip())
    whole = boxed(text) or (delimited[1] or delimited[2] if delimited else text)
    # math-verify would take the 2 out of a bare `2\sqrt{3}`, but it reads a box whole.
    return _parse(rf"\boxed{{{whole}}}")


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=_time_limit())


def _time_limit() -> int | None:
    """math-verify's limit is a signal, which only the main thread can use."""
    return TIME_LIMIT_SECONDS if threading.current_thread() is threading.main_thread() else None
