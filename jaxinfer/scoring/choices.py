"""The letter with which an output answers a multiple-choice question."""

import regex

from jaxinfer.scoring.benchmarks import References
from jaxinfer.scoring.latex import boxed

_DECORATION = r"""(?:[\s*_`"'$(\[{]|\\text\w*)*+"""
# "A" and "I" are also words, as in "A dog" and "I think".
_AFTER_A_LETTER = "is|was|seems|because|since|as|and|or|which|that|given|based|rather|would|must"
_NOT_A_WORD = (
    rf"(?!(?<!(?i:answer is|would be|must be|option|choice) )A +(?!(?:{_AFTER_A_LETTER})\b)\p{{Ll}}"
    r"|I +\p{Ll})"
)
# A small letter counts only in brackets, as a label, or alone after a colon.
_SMALL = r"(?<=\(|(?m:^))[a-z](?=\))|(?<=: )[a-z](?=\.?(?m:$))"
_LETTER = rf"(?<![\w'\u2019°-]){_NOT_A_WORD}(?P<letter>[A-Z]|{_SMALL})(?![\w'\u2019-]|\.\w)"
_NO_OTHER = r"(?![)\]*]*(?:,| or| and|/) ?[(\[*]*[A-H]\b)"  # "B or C" chooses neither.

_ALONE = regex.compile(rf"{_DECORATION}(?P<letter>[A-Za-z])\W*")
_DECLARED = regex.compile(
    r"(?i:\b(?:(?:answer|(?:correct|right|best) (?:option|choice))\**(?: is| would be|:)"
    r"|it must be)[*:]*)"
    rf"{_DECORATION}(?i:(?:option|choice) {_DECORATION})?{_LETTER}{_NO_OTHER}"
)
_LEADING = regex.compile(rf"(?m)^(?:[ *(\[])*+{_LETTER}(?:[.):\]*]|$)")
_MENTIONED = regex.compile(rf"(?<!\bnot \(?)(?=[A-Ja-j]){_LETTER}")


def chosen_letter(text: str) -> str | None:
    """Takes the clearest sign of a choice. An output that only lists the options has none."""
    if alone := _ALONE.fullmatch(boxed(text) or text):
        return alone["letter"].upper()
    if declared := _DECLARED.findall(text):
        return declared[-1].upper()
    for pattern in (_LEADING, _MENTIONED):
        if letters := set(pattern.findall(text)):
            return letters.pop().upper() if len(letters) == 1 else None
    return None


def reference_letter(text: str) -> str | None:
    """A reference must lead with its letter, since "Vitamin C" is a choice's text."""
    found = _ALONE.fullmatch(text) or _LEADING.match(text)
    return found["letter"].upper() if found else None


def same_choice(text: str, references: References) -> float:
    letter = chosen_letter(text)
    return float(letter is not None and letter in map(chosen_letter, references))


def canonical_choice(text: str) -> str:
    return chosen_letter(text) or text
