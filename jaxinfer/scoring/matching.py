"""The metrics that compare words. Each gives the best score over the references, from 0 to 1."""

import re

from jaxinfer.scoring.benchmarks import References, overlap_f1
from jaxinfer.scoring.terms import Term, names_a_version, normalize, split_terms

_WRAPPERS = "\"'`* “”「」\N{LEFT SINGLE QUOTATION MARK}"
# As in SQuAD, "U.S." is "US". A sign, or punctuation between digits, changes a number.
_IGNORED_PUNCTUATION = re.compile(r"(?!-$)(?:(?<=[^0-9])[-_'.]|(?<=.)[-_'.](?![0-9]))")
_NUMBER = re.compile("-?[0-9]")


def exact_match(text: str, references: References) -> float:
    """Ignores letter case, spacing, a number's spelling, and quotes or a full stop round it all."""
    cases = ((reference, names_a_version(reference)) for reference in references)
    return float(any(bare(text, zeros) == bare(reference, zeros) for reference, zeros in cases))


def bare(text: str, keep_zeros: bool = False) -> str:
    """Returns a text without the differences that `exact_match` ignores."""
    return _unwrapped(" ".join(normalize(text, keep_zeros).casefold().split()))


def substring(text: str, references: References) -> float:
    """Whether a reference occurs as whole words and numbers, with no negation just before it."""
    # The full stop of a reference may end its sentence, or belong to it as in "U.S."
    forms = {form for reference in references for form in (reference, _unwrapped(reference))}
    found = any(_occurs(*_terms_of(form, text)) for form in forms)
    return float(found or exact_match(text, references))


def f1(text: str, references: References) -> float:
    """Computes SQuAD's word overlap. As in DROP, an answer with the wrong number scores 0."""
    return max(_f1(*_terms_of(reference, text)) for reference in references)


def _unwrapped(text: str) -> str:
    return re.sub(r"[.。]$", "", text.strip(_WRAPPERS)).strip(_WRAPPERS) or text


def _terms_of(reference: str, text: str) -> tuple[list[Term], list[Term]]:
    keep_zeros = names_a_version(reference)
    return list(split_terms(reference, keep_zeros)), list(split_terms(text, keep_zeros))


def _occurs(wanted: list[Term], terms: list[Term]) -> bool:
    pattern = " ".join(map(_key, wanted))
    found = " ".join(map(_key, _candidates(wanted, terms)))
    return bool(wanted) and f" {pattern} " in f" {found} "


def _f1(wanted: list[Term], terms: list[Term]) -> float:
    right = _content_words(wanted)
    found = _content_words(_candidates(wanted, terms))
    right_numbers = set(filter(_NUMBER.match, right))
    found_numbers = set(filter(_NUMBER.match, found))
    if right_numbers - found_numbers and found_numbers - right_numbers:
        return 0.0
    return overlap_f1(found, right)


def _candidates(wanted: list[Term], terms: list[Term]) -> list[Term]:
    """Where the whole reference is "A", "I" or "no", the same word inside a phrase is no answer."""
    words = [term.text for term in wanted if term.is_word]
    return [term for term in terms if not (term.is_function_word and words == [term.text])]


def _key(term: Term) -> str:
    """A negated word matches only the same word negated."""
    return f"¬{term.text}" if term.is_negated and term.is_word else term.text


def _content_words(terms: list[Term]) -> list[str]:
    """An answer that is nothing but articles or punctuation keeps them."""
    words = [term for term in terms if term.is_word]
    content = [word for word in words if not word.is_article] or words
    keys = [_key(word._replace(text=_IGNORED_PUNCTUATION.sub("", word.text))) for word in content]
    return keys or [term.text for term in terms]
