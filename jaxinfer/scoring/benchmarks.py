"""The benchmarks' scorers, from 0 to 1. `matching.py` has those for a user's own prompts."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

References = Sequence[str]
LETTERS = "ABCD"

_ANSWER_MARKER = re.compile(r"(?:answer|option) is:?|answer:", re.IGNORECASE)
_LONE_LETTER = re.compile(rf"(?<![\w'-])[{LETTERS}](?![\w'-])")


def share_found(text: str, references: References) -> float:
    folded = _folded(text)
    return sum(_folded(reference) in folded for reference in references) / len(references)


def word_f1(text: str, references: References) -> float:
    """Computes SQuAD's F1, which leaves out punctuation and articles."""

    def words(value: str) -> list[str]:
        bare = value.lower().translate(str.maketrans("", "", string.punctuation))
        return re.sub(r"\b(?:an?|the)\b", " ", bare).split() or bare.split()

    return max(overlap_f1(words(text), words(reference)) for reference in references)


def character_f1(text: str, references: References) -> float:
    def characters(value: str) -> list[str]:
        # Full-width forms become ASCII only for the test, so that their symbols go too.
        return [
            character
            for character in "".join(value.lower().split())
            if unicodedata.category(character)[0] != "P"
            and unicodedata.normalize("NFKC", character) not in string.punctuation
        ]

    return max(overlap_f1(characters(text), characters(reference)) for reference in references)


def first_digits(text: str, references: References) -> float:
    found = re.search("[0-9]+", text)
    return float(found is not None and found[0] in references)


def first_number(text: str, references: References) -> float:
    found = re.search(r"[0-9]+(\.[0-9]+)?", text)
    return float(found is not None and Decimal(found[0]) == Decimal(references[0]))


def last_integer(text: str, references: References) -> float:
    last = _words(text, ".`'\":")[-1:]
    is_integer = last and re.fullmatch("[-+]?[0-9]+", last[0])
    return float(bool(is_integer) and Decimal(last[0]) == Decimal(references[0]))


def integer_prefix(text: str, references: References) -> float:
    """Returns the share of the references that the text matches before its first wrong integer."""
    matched = 0
    for found, wanted in zip(re.finditer("(?<![0-9])-?[0-9]+", text), references, strict=False):
        if Decimal(found[0]) != Decimal(wanted):
            break
        matched += 1
    return matched / len(references)


def whole_words(text: str, references: References) -> float:
    def spaced(value: str) -> str:
        return " ".join(["", *_words(value, ":\"'.,?!{}`*"), ""])

    return float(any(spaced(reference) in spaced(text) for reference in references))


def any_name(text: str, references: References) -> float:
    return whole_words(text.upper(), [name.upper() for name in references])


def chosen_option(text: str, references: References) -> float:
    """The references are the right option's text and its letter."""
    option, letter = references
    text = text.strip()
    if text == option:
        return 1.0
    if leading := _LONE_LETTER.match(text):
        return float(leading[0] == letter)
    if marker := _ANSWER_MARKER.search(text):
        return _opens_with_option(text[marker.end() :], option, letter)
    lone = _LONE_LETTER.search(text)
    return float(lone is not None and lone[0] == letter)


def chosen_function(text: str, references: References) -> float:
    """This is stricter than `chosen_option`, since these answers often discuss every option."""
    function, letter = references
    if re.match(rf"{letter}([.:]|$)", text.strip()):
        return 1.0
    for marker in ("answer is:", "is:", "answer:"):
        if marker in text:
            return _opens_with_option(text.partition(marker)[2], function, letter)
    return 0.0


def rouge_lsum(text: str, references: References) -> float:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import, and optional

    return RougeScorer(["rougeLsum"]).score_multi(references, text)["rougeLsum"].fmeasure


def overlap_f1(found: Sequence[str], wanted: Sequence[str]) -> float:
    shared = (Counter(found) & Counter(wanted)).total()
    return 2 * shared / (len(found) + len(wanted)) if shared else 0.0


def _opens_with_option(text: str, option: str, letter: str) -> float:
    text = re.sub(r"^([\s`'\"*(-]|[Oo]ption\b)+", "", text)
    return float(bool(re.match(rf"({re.escape(option)}|{letter})(?!\w)", text)))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _words(text: str, separators: str) -> list[str]:
    return text.translate(dict.fromkeys(map(ord, separators), " ")).split()
